//! `${secrets:name}` and `${env:NAME}` in a config.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;

use crate::fault;

type Variables = HashMap<String, String>;

#[derive(Default)]
pub struct Secrets {
    /// `.env.local` over `.env`.
    dotenv: Variables,
    /// The declared stores, each with the variables of its own file.
    stores: Vec<(String, Variables)>,
}

fn read(path: &Path) -> Result<Variables> {
    // The parser's own message would show the line, and so the secret.
    dotenvy::from_path_iter(path).and_then(Iterator::collect).map_err(|error| match error {
        dotenvy::Error::Io(error) => fault!(Input, "cannot read {}: {error}", path.display()),
        _ => fault!(Input, "{} has a line that is not NAME=value", path.display(); "quote values that hold spaces"),
    })
}

impl Secrets {
    /// With the `.env` files of this folder.
    pub fn beside(folder: &Path) -> Result<Secrets> {
        let mut secrets = Secrets::default();
        for path in [".env", ".env.local"].map(|name| folder.join(name)).iter().filter(|path| path.is_file()) {
            secrets.dotenv.extend(read(path)?);
        }
        Ok(secrets)
    }

    pub fn add_store(&mut self, name: String, file: Option<&Path>) -> Result<()> {
        self.stores.push((name, file.map(read).transpose()?.unwrap_or_default()));
        Ok(())
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().or_else(|| self.dotenv.get(name).cloned())
    }

    fn find(&self, store: &str, key: &str) -> Result<String> {
        let stores = self.stores.iter().rev().filter(|(name, _)| store == "secrets" || name == store);
        let files: Vec<_> = stores.map(|(_, variables)| variables).collect();
        if files.is_empty() && !matches!(store, "secrets" | "env") {
            return Err(
                fault!(Input, "no secret store is named {store:?}"; "write ${{secrets:{key}}} or ${{env:{key}}}"),
            );
        }
        let upper = key.to_ascii_uppercase();
        let names = [format!("SPICE_{key}"), key.to_owned(), format!("SPICE_{upper}"), upper.clone()];
        let value =
            |name: &String| files.iter().find_map(|file| file.get(name).cloned()).or_else(|| self.variable(name));
        names.iter().find_map(value).ok_or_else(
            || fault!(Input, "the secret {key:?} is not set"; "set ${upper}, or put it in a .env file beside the config"),
        )
    }

    /// The text with each reference replaced.
    pub fn expand(&self, mut text: &str) -> Result<String> {
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            expanded += before;
            let reference = rest.split_once('}').and_then(|(inner, after)| Some((inner.split_once(':')?, after)));
            match reference.map(|((store, key), after)| (store.trim(), key.trim(), after)) {
                Some((store, key, after)) if is_name(store) && is_name(key) => {
                    expanded += &self.find(store, key)?;
                    text = after;
                }
                _ => {
                    expanded += "${";
                    text = rest;
                }
            }
        }
        Ok(expanded + text)
    }
}
