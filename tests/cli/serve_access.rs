//! `cdc serve`: who gets in.

use ring::hmac;
use serde_json::json;

use crate::serve_support::{JSON, Server};
use crate::support::{Copy, create};

const SECRET: &[u8; 32] = b"thirty-two bytes for a test only";

fn order(note: &str) -> String {
    create("orders", 1, json!({"id": 1, "note": note}))
}

#[test]
fn on_loopback_a_web_page_is_kept_out() {
    let copy = Copy::new("sqlite");
    let server = copy.serve(&["--allow-host", "copy.test"]);
    for host in ["localhost:8090", "127.0.0.1", "[::1]:8090", "Copy.test:443"] {
        server.send("POST /v1/sql", &[&format!("Host: {host}")], "select 1").ok();
    }
    for host in ["other.test", "localhost.other.test:8090", "127.0.0.1.other.test"] {
        server.send("POST /v1/sql", &[&format!("Host: {host}")], "select 1").refused(403, "--allow-host");
    }
    server.send("POST /v1/cdc", &[JSON, "Origin: null"], order("a")).refused(403, "Origin");
    assert!(copy.tables().is_empty());
}

#[test]
fn another_address_needs_auth_and_no_auth_opens_ingest_only() {
    let copy = Copy::new("sqlite");
    copy.run(&["serve", "--listen", "0.0.0.0:0"], "").ends(2, &["--api-key", "--no-auth"]);
    assert!(!copy.db().exists());
    let server = copy.serve(&["--listen", "0.0.0.0:0", "--no-auth"]);
    server.send("POST /v1/cdc", &[JSON, "Host: copy.test"], order("a")).applied(1);
    server.send("POST /v1/sql", &[], "select 1").refused(401, "--api-key");
    server.get("/metrics").refused(401, "");
    server.get("/v1/datasets").refused(401, "");
    server.get("/health").ok();
}

#[test]
fn a_key_reads_and_only_an_rw_key_writes() {
    let copy = Copy::new("sqlite");
    let server = Server::start(copy.serve_command(&[]).env("CDC_API_KEYS", "writer:rw,reader,other:ro"));
    let post = |headers: &[&str]| server.send("POST /v1/cdc", &[&[JSON], headers].concat(), order("a"));
    post(&[]).refused(401, "API key");
    post(&["X-API-Key: writer:rw"]).refused(401, "API key");
    post(&["X-API-Key: write"]).refused(401, "API key");
    post(&["X-API-Key: reader", "Authorization: Bearer writer"]).refused(403, "API key does not allow write access");
    post(&["X-API-Key: writer"]).applied(1);
    post(&["Authorization: bEARER writer"]).applied(1);
    server.send("POST /v1/datasets/unknown/cdc", &[], "").refused(401, "API key");
    server.send("POST /v1/sql", &[], "select 1").refused(401, "API key");
    server.send("POST /v1/sql", &["X-API-Key: other"], "select 1").ok();
    server.get("/v1/ready").ok();
    assert!(!server.stop().contains("writer"));
    copy.run(&["serve", "--api-key", ":rw"], "").ends(2, &["empty"]);
}

#[test]
fn a_webhook_signature_must_be_right_and_fresh_and_works_once() {
    let copy = Copy::new("sqlite");
    let secret = format!("whsec_{}", base64_simd::STANDARD.encode_to_string(SECRET));
    let server = copy.serve(&["--key", "id", "--webhook-secret", &secret]);
    let now = chrono::Utc::now().timestamp();
    let post = |id: &str, time: i64, signed: &str, sent: &str| {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET), format!("{id}.{time}.{signed}").as_bytes());
        let signature = format!("webhook-signature: v1,b2xk v1,{}", base64_simd::STANDARD.encode_to_string(tag));
        let headers = [JSON, &format!("webhook-id: {id}"), &format!("webhook-timestamp: {time}"), &signature];
        server.send("POST /v1/cdc", &headers, sent)
    };
    let (old, new) = (order("old"), order("new"));
    server.post(&old).refused(401, "webhook-signature");
    post("msg_1", now, &old, &new).refused(401, "wrong");
    post("msg_1", now - 3600, &old, &old).refused(401, "webhook-timestamp");
    post("msg_1", now, &old, &old).applied(1);
    post("msg_2", now, &new, &new).applied(1);
    post("msg_1", now, &old, &old).applied(0);
    assert_eq!(copy.table("orders"), ["1,new"]);
    copy.run(&["serve", "--webhook-secret", "c2hvcnQ="], "").ends(2, &["24 to 64 bytes"]);
}

#[test]
fn tls_is_served_with_a_certificate_and_its_key() {
    let copy = Copy::new("sqlite");
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
                -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 && openssl ec -in key.pem -out sec1.pem";
    copy.shell(make, "").succeeds();
    copy.run(&["serve", "--tls-cert", "cert.pem", "--tls-key", "sec1.pem"], "").fails(&["openssl pkcs8"]);
    let server = copy.serve(&["--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    let curl =
        format!("curl -fsS --cacert cert.pem https://127.0.0.1:{}/v1/cdc -H '{JSON}' --data-binary @-", server.port);
    assert_eq!(copy.shell(&curl, order("a")).succeeds().text(), r#"{"applied":1,"dataset":"orders"}"#);
    server.stop();
}
