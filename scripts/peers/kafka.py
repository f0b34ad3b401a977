"""A scratch Apache Kafka of one KRaft node, from Maven Central."""

import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewPartitions, NewTopic

VERSION = "4.1.0"
HOME = Path(__file__).resolve().parents[2] / f"target/kafka-{VERSION}"
USER, PASSWORD = "ada", "s3cret-of-ada"
LISTENERS = {"OPEN": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", "SASL": "SASL_SSL", "TLS": "SSL", "MUTUAL": "SSL"}
LOGIN = "org.apache.kafka.common.security"


def java(program: str, *args: str) -> list[str]:
    """The command for one of Kafka's classes, which are fetched the first time."""
    if not (HOME / "libs").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        own = (
            "<modelVersion>4.0.0</modelVersion><groupId>cdc</groupId><artifactId>peer</artifactId><version>0</version>"
        )
        needs = "".join(
            f"<dependency><groupId>org.apache.kafka</groupId><artifactId>{name}</artifactId>"
            f"<version>{VERSION}</version></dependency>"
            for name in ["kafka_2.13", "kafka-tools"]
        )
        (HOME / "pom.xml").write_text(f"<project>{own}<dependencies>{needs}</dependencies></project>")
        subprocess.run(
            ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=part"], cwd=HOME, check=True
        )
        (HOME / "part").rename(HOME / "libs")
    return ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{HOME}/libs/*", program, *args]


def _certificates(folder: Path) -> None:
    """Two authorities, and the certificates that the first gives the broker and a client."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    script = f"""
        {new} -subj /CN=ca -nodes -keyout ca.key -out ca.pem
        {new} -subj /CN=stranger -nodes -keyout stranger.key -out stranger.pem
        {new} {leaf} -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -nodes -keyout broker.key -out broker.pem
        {new} {leaf} -subj /CN=client -passout pass:{PASSWORD} -keyout client.key -out client.pem
        cat broker.key broker.pem > keystore.pem
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, check=True)


class Kafka:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in LISTENERS]
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in zip(LISTENERS, ports, strict=True)}
        self.brokers = self.addresses["OPEN"]
        _certificates(folder)
        (folder / "server.properties").write_text("".join(f"{key}={value}\n" for key, value in self._settings()))
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
        storage = java("kafka.tools.StorageTool", "format", "-t", "Y2RjLXRlc3QtY2x1c3Rlcg", "-c", "server.properties")
        subprocess.run(storage + users, cwd=folder, capture_output=True, check=True)

    def _settings(self) -> Iterable[tuple[str, object]]:
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "OPEN",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, protocol in LISTENERS.items()),
            "log.dirs": "data",
            "log.retention.ms": -1,
            "auto.create.topics.enable": "false",
            "broker.heartbeat.interval.ms": 300,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": "ca.pem",
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl.plain.sasl.jaas.config": (
                f'{LOGIN}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": f"{LOGIN}.scram.ScramLoginModule required;",
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": f"{LOGIN}.scram.ScramLoginModule required;",
        }.items()

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            command = java("kafka.Kafka", "server.properties")
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.admin = AdminClient(self.client())
        while True:
            assert self.process.poll() is None, (self.folder / "log").read_text()
            try:
                if self.admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                time.sleep(0.1)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def client(self, **settings: Any) -> dict[str, Any]:
        """Settings for a client. Underscores in the names stand for dots."""
        own = {"bootstrap.servers": self.brokers, "log_level": 0, "reconnect.backoff.max.ms": 300}
        return own | {name.replace("_", "."): value for name, value in settings.items()}

    def create(self, partitions: int, name: str | None = None) -> str:
        """A new topic, named as Debezium would name that of the table `orders`."""
        name = name or f"db{uuid.uuid4().hex[:8]}.public.orders"
        self.admin.create_topics([NewTopic(name, partitions, 1)])[name].result()
        self._await_partitions(name, partitions)
        return name

    def grow(self, topic: str, partitions: int) -> None:
        self.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
        self._await_partitions(topic, partitions)

    def delete(self, topic: str) -> None:
        self.admin.delete_topics([topic])[topic].result()
        self._await_partitions(topic, 0)

    def _await_partitions(self, topic: str, count: int) -> None:
        while len(self.admin.list_topics(topic, timeout=60).topics[topic].partitions) != count:
            time.sleep(0.02)

    def send(self, topic: str, messages: Iterable[dict[str, Any]], **settings: Any) -> None:
        """Each message is the arguments of `Producer.produce`."""
        failures: list[object] = []
        own = self.client(enable_idempotence=True, delivery_report_only_error=True, **settings)
        producer = Producer(own | {"on_delivery": lambda error, _: failures.append(error)})
        producer.list_topics(topic, timeout=60)
        for count, message in enumerate(messages, 1):
            producer.produce(topic, **message)
            if count % 50_000 == 0:
                producer.flush()
        assert producer.flush(120) == 0 and not failures, failures


@contextmanager
def kafka() -> Iterator[Kafka]:
    with tempfile.TemporaryDirectory() as folder:
        broker = Kafka(Path(folder))
        try:
            broker.start()
            yield broker
        finally:
            broker.process.kill()
            broker.process.wait()
