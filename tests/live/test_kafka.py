"""`cdc kafka-consume` on a real Apache Kafka."""

import io
import json
import os
import random
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from peers import kafka as peer


@pytest.fixture(scope="module")
def kafka():
    with peer.kafka() as broker:
        yield broker


one_engine = pytest.mark.parametrize("copy", ["sqlite"], indirect=True)


def change(id, v, **more):
    """The message that gives a row this value, or that deletes it."""
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "orders", "lsn": id}
    before, after = ({"id": id, "v": None}, None) if v is None else (None, {"id": id, "v": v})
    value = {"before": before, "after": after, "source": source, "op": "d" if v is None else "u"}
    return {"key": json.dumps({"id": id}), "value": json.dumps(value)} | more


def history(count, seed):
    """Random messages, and the table that they leave. Some deletes are only a tombstone, as after compaction."""
    rng, messages, table = random.Random(seed), [], {}
    for number in range(count):
        id, roll = rng.randrange(count // 5), rng.random()
        if roll < 0.8 or id not in table:
            table[id] = f"v{number}"
            messages.append(change(id, table[id]))
        else:
            del table[id]
            messages += [change(id, None)] * (roll < 0.95) + [change(id, None, value=None)]
    return messages, table


def orders(copy):
    return {row["id"]: row["v"] for row in copy.query("select * from orders")}


def command(copy, brokers, topic, *flags):
    return [copy.cdc, "kafka-consume", "-b", brokers, "-t", topic, *flags]


def consume(copy, brokers, topic, *flags, status=0, **variables):
    line = command(copy, brokers, topic, "--db", copy.path, "-e", *flags)
    done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert peer.PASSWORD not in done.stderr
    return done.stderr


@contextmanager
def following(copy, kafka, topic, refresh_ms=200):
    line = command(copy, kafka.brokers, topic, "--db", copy.path, f"-Xtopic.metadata.refresh.interval.ms={refresh_ms}")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def await_orders(copy, table):
    deadline, found = time.monotonic() + 120, None
    while found != table:
        assert time.monotonic() < deadline, found
        time.sleep(0.05)
        try:
            found = orders(copy)
        except AssertionError as no_table_yet:
            found = no_table_yet


@pytest.mark.parametrize("way", ["direct", "piped"])
def test_kills_at_random_moments_leave_the_exact_tables(kafka, copy, way):
    rng, (messages, table) = random.Random(5), history(12_000, seed=1)
    keyed, keyless = kafka.create(6), kafka.create(6, f"{way}-{copy.path.suffix[1:]}.log")
    kafka.send(keyed, messages)
    # Equal rows with no position, so that only offsets can tell a repeat.
    kafka.send(keyless, [{"value": json.dumps({"n": n // 3}), "partition": n % 6} for n in range(12_000)])

    def start(topic, *flags):
        batches = ["--batch-size", "97"]
        line = command(copy, kafka.brokers, topic, "-e", *batches, *flags)
        if way == "direct":
            return [subprocess.Popen([*line, "--db", copy.path])]
        reader = subprocess.Popen(line, stdout=subprocess.PIPE)
        with reader.stdout:
            return [reader, subprocess.Popen([copy.cdc, "apply", "--db", copy.path, *batches], stdin=reader.stdout)]

    def stored_offsets(topic):
        try:
            [row] = copy.query(f"select value from _cdc_meta where key = 'topic:{topic}'")
        except (AssertionError, ValueError):
            return 0
        return sum(json.loads(row["value"])["next"].values())

    for topic, total, flags in [(keyed, len(messages), []), (keyless, 12_000, ["--envelope", "none"])]:
        reached = [0]
        for _ in range(6):
            processes = start(topic, *flags)
            while processes[-1].poll() is None and stored_offsets(topic) == reached[-1]:
                pass
            time.sleep(rng.uniform(0, 0.02))
            for process in rng.sample(processes, len(processes)):
                process.kill()
                time.sleep(rng.uniform(0, 0.005))
            for process in processes:
                process.wait()
            reached.append(stored_offsets(topic))
        assert any(0 < offsets < total for offsets in reached), "no kill came in the midst of the topic"
        assert not any(process.wait() for process in start(topic, *flags))
    assert orders(copy) == table
    assert copy.query("select n, count(*) c from log group by n order by n") == [{"n": n, "c": 3} for n in range(4000)]


@one_engine
@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"])
def test_sasl_over_tls(kafka, copy, mechanism):
    topic, brokers = kafka.create(1), kafka.addresses["SASL"]
    kafka.send(topic, [change(1, "a")])
    flags = [
        f"-Xsasl.username={peer.USER}",
        f"-Xsasl.mechanism={mechanism}",
        f"-Xssl.ca.location={kafka.folder}/ca.pem",
    ]
    assert "refused the credentials" in consume(copy, brokers, topic, *flags, status=1, CDC_KAFKA_PASSWORD="wrong")
    consume(copy, brokers, topic, *flags, CDC_KAFKA_PASSWORD=peer.PASSWORD)
    kafka.send(topic, [change(2, "b")])
    (kafka.folder / "password").write_text(peer.PASSWORD + "\n")
    consume(copy, brokers, topic, *flags, "--password-file", kafka.folder / "password")
    assert orders(copy) == {1: "a", 2: "b"}


@one_engine
def test_tls_checks_the_broker_and_shows_a_client_certificate(kafka, copy):
    topic, trust = kafka.create(1), f"-Xssl.ca.location={kafka.folder}/ca.pem"
    kafka.send(topic, [change(1, "a")])
    stranger = f"-Xssl.ca.location={kafka.folder}/stranger.pem"
    assert "no TLS connection" in consume(copy, kafka.addresses["TLS"], topic, stranger, status=1)
    consume(copy, kafka.addresses["TLS"], topic, trust)
    kafka.send(topic, [change(2, "b")])
    assert "error: " in consume(copy, kafka.addresses["MUTUAL"], topic, trust, status=1)
    own = [f"-Xssl.certificate.location={kafka.folder}/client.pem", f"-Xssl.key.location={kafka.folder}/client.key"]
    consume(copy, kafka.addresses["MUTUAL"], topic, trust, *own, CDC_KAFKA_KEY_PASSWORD=peer.PASSWORD)
    assert orders(copy) == {1: "a", 2: "b"}


@one_engine
def test_every_compression_is_read_and_a_time_chooses_the_start(kafka, copy):
    topic, codecs = kafka.create(2), ["none", "gzip", "snappy", "lz4", "zstd"]
    for id, codec in enumerate(codecs):
        message = change(id, codec * 500, partition=min(id, 1), timestamp=1_700_000_000_000 + 1000 * id)
        kafka.send(topic, [message], compression_type=codec)
    consume(copy, kafka.brokers, topic, "--from", "2023-11-14T22:13:20.5Z")
    assert orders(copy) == {id: codec * 500 for id, codec in enumerate(codecs) if id > 0}


@one_engine
def test_aborted_and_open_transactions_are_not_read(kafka, copy):
    topic, producer = kafka.create(1), Producer(kafka.client(transactional_id="shop"))
    producer.init_transactions(60)

    def begin(id, v):
        producer.begin_transaction()
        producer.produce(topic, **change(id, v))
        producer.flush()

    begin(1, "committed")
    producer.commit_transaction()
    begin(2, "aborted")
    producer.abort_transaction()
    begin(3, "open")
    consume(copy, kafka.brokers, topic, "--group", "shop")
    assert orders(copy) == {1: "committed"}
    producer.commit_transaction()
    # The commit's marker is written a moment later.
    for _ in range(100):
        if len(orders(copy)) > 1:
            break
        consume(copy, kafka.brokers, topic)
    assert orders(copy) == {1: "committed", 3: "open"}
    # The markers count as read, so that a monitor sees no lag.
    assert Consumer(kafka.client(group_id="shop")).committed([TopicPartition(topic, 0)], 60)[0].offset == 6


def test_deleted_records_are_an_error_unless_they_had_been_read(kafka, copy):
    topic = kafka.create(1)

    def delete_before(offset):
        [deleted] = kafka.admin.delete_records([TopicPartition(topic, 0, offset)]).values()
        deleted.result()

    kafka.send(topic, [change(0, "a"), change(1, "a")])
    consume(copy, kafka.brokers, topic)
    delete_before(2)
    consume(copy, kafka.brokers, topic)
    kafka.send(topic, [change(id, "a") for id in (2, 3, 4)])
    delete_before(4)
    said = consume(copy, kafka.brokers, topic, status=1)
    assert "offsets 2 to 3 were deleted" in said and "new snapshot" in said
    with pytest.raises(AssertionError, match="the database needs them from 2"):
        copy.run("apply", "--db", copy.path, stdin=copy.run(*command(copy, kafka.brokers, topic, "-e")[1:]))
    assert list(orders(copy)) == [0, 1]
    assert "offsets 2 to 3 were deleted" in consume(copy, kafka.brokers, topic, "--skip-lost")
    assert sorted(orders(copy)) == [0, 1, 4]


@one_engine
def test_a_topic_that_is_created_again_is_never_read_on(kafka, copy):
    topic = kafka.create(1)
    kafka.send(topic, [change(1, "old")])
    # It is held still until the new topic has grown past its offset.
    with following(copy, kafka, topic, refresh_ms=600_000) as process:
        await_orders(copy, {1: "old"})
        process.send_signal(signal.SIGSTOP)
        kafka.delete(topic)
        kafka.create(1, topic)
        kafka.send(topic, [change(id, "new") for id in range(5)])
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 1
        assert "created again" in process.stderr.read()
    assert "created again" in consume(copy, kafka.brokers, topic, status=1)
    assert orders(copy) == {1: "old"}


@one_engine
def test_new_partitions_are_read_after_the_older_ones(kafka, copy):
    topic = kafka.create(1)
    kafka.send(topic, [change(1, "a")])
    with following(copy, kafka, topic):
        await_orders(copy, {1: "a"})
        kafka.grow(topic, 2)
        kafka.send(topic, [change(2, "b", partition=1)])
        await_orders(copy, {1: "a", 2: "b"})
    kafka.send(topic, [change(1, "x" * 1000, partition=0)] * 5000)
    kafka.grow(topic, 3)
    kafka.send(topic, [change(1, "moved", partition=2)])
    consume(copy, kafka.brokers, topic)
    assert orders(copy) == {1: "moved", 2: "b"}


@one_engine
def test_avro_frames_follow_their_registry_through_a_schema_change(kafka, copy):
    def record(name, **fields):
        return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}

    def envelope(**columns):
        return record("Envelope", before=["null", record("Value", **columns)], after=["null", "Value"], op="string")

    schemas = [record("Key", id="long"), envelope(id="long", v="string"), envelope(id="long", v="string", n="int")]

    def frame(number, datum):
        out = io.BytesIO()
        fastavro.schemaless_writer(out, schemas[number], datum)
        return number.to_bytes(5, "big") + out.getvalue()

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            number = int(self.path.split("?")[0].rsplit("/", 1)[1])
            self.wfile.write(json.dumps({"schema": json.dumps(schemas[number])}).encode())

    rows = [(1, {"id": 1, "v": "a"}), (1, {"id": 2, "v": "b"}), (2, {"id": 3, "v": "c", "n": 7})]
    topic = kafka.create(1)
    messages = [{"key": frame(0, row), "value": frame(n, {"before": None, "after": row, "op": "c"})} for n, row in rows]
    kafka.send(topic, [*messages, {"key": frame(0, {"id": 2})}])
    with HTTPServer(("127.0.0.1", 0), Registry) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{registry.server_port}"
        consume(copy, kafka.brokers, topic, "--registry", url, NO_PROXY="127.0.0.1")
        registry.shutdown()
    assert copy.query("select * from orders order by id") == [{"id": 1, "v": "a", "n": None}, rows[2][1]]


@one_engine
def test_a_dump_by_the_console_consumer_decodes_to_the_same_table(kafka, copy):
    topic, (messages, table) = kafka.create(6), history(3000, seed=2)
    kafka.send(topic, messages)
    flags = f"--bootstrap-server {kafka.brokers} --topic {topic} --from-beginning --max-messages {len(messages)}"
    flags += "".join(f" --property print.{part}=true" for part in ["key", "partition", "offset", "timestamp"])
    console = peer.java("org.apache.kafka.tools.consumer.ConsoleConsumer", *flags.split())
    copy.load(stdin=subprocess.run(console, capture_output=True, check=True, timeout=120).stdout)
    direct = type(copy)(copy.path.with_name("direct.duckdb"))
    consume(direct, kafka.brokers, topic)
    assert orders(copy) == orders(direct) == table


@one_engine
def test_a_broker_restart_is_waited_out(kafka, copy):
    topic, (messages, table) = kafka.create(6), history(3000, seed=3)
    kafka.send(topic, [change(-1, "first")])
    with following(copy, kafka, topic) as process:
        await_orders(copy, {-1: "first"})
        kafka.send(topic, messages[:1500])
        kafka.stop()
        assert any("waiting for Kafka" in line for line in process.stderr)
        kafka.start()
        kafka.send(topic, messages[1500:])
        await_orders(copy, table | {-1: "first"})
        process.terminate()
        assert process.wait() == 0
