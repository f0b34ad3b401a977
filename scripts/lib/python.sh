# shellcheck shell=bash
# Sourced from the project's root. Puts the Python packages of the live tests, the benchmark and the linters on the PATH.

python_env=${CDC_PYTHON_ENV:-$PWD/target/python}
if ! cmp -s scripts/requirements.txt "$python_env/requirements.txt"; then
  python3 -m venv "$python_env"
  "$python_env/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
  cp scripts/requirements.txt "$python_env/requirements.txt"
fi
export PATH=$python_env/bin:$PATH PYTHONDONTWRITEBYTECODE=1
