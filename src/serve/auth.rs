//! Who may post events, and who may read.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use super::http::{Refusal, Request};
use crate::fault;

/// How far a signed request's time may be from ours, as Standard Webhooks advises.
pub const TOLERANCE_SECONDS: u64 = 300;

pub struct AuthOptions {
    pub listen: SocketAddr,
    /// Each with its `:rw` or `:ro`, if it has one.
    pub api_keys: Vec<String>,
    pub webhook_secret: Option<String>,
    pub no_auth: bool,
    /// Names for a server on loopback, beside its own.
    pub hosts: Vec<String>,
}

pub struct Auth {
    is_loopback: bool,
    /// Each key's hash, which hides its length too, and whether it may write.
    keys: Vec<(digest::Digest, bool)>,
    webhook: Option<hmac::Key>,
    no_auth: bool,
    hosts: Vec<String>,
}

/// What a request's headers allow, before its body has been read.
pub enum Pass {
    Granted,
    IfSigned,
}

fn hash(key: &str) -> digest::Digest {
    digest::digest(&digest::SHA256, key.as_bytes())
}

impl Auth {
    pub fn new(options: AuthOptions) -> Result<Auth> {
        let AuthOptions { listen, api_keys, webhook_secret, no_auth, hosts } = options;
        let key = |text: &String| {
            let text = text.trim();
            let (key, writes) =
                text.strip_suffix(":rw").map_or((text.strip_suffix(":ro").unwrap_or(text), false), |key| (key, true));
            match key.is_empty() || !key.is_ascii() {
                true => Err(fault!(Usage, "an API key is empty or not ASCII"; "make one with: openssl rand -hex 24")),
                false => Ok((hash(key), writes)),
            }
        };
        let secret = |text: String| {
            let bytes = base64_simd::forgiving_decode_to_vec(text.trim().trim_start_matches("whsec_").as_bytes());
            let bytes = bytes.ok().filter(|bytes| (24..=64).contains(&bytes.len())).ok_or_else(
                || fault!(Usage, "the webhook secret is not 24 to 64 bytes in base64"; "make one with: openssl rand -base64 32"),
            );
            bytes.map(|bytes| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        };
        let (keys, webhook) =
            (api_keys.iter().map(key).collect::<Result<Vec<_>>>()?, webhook_secret.map(secret).transpose()?);
        let is_loopback = listen.ip().to_canonical().is_loopback();
        if !is_loopback && keys.is_empty() && webhook.is_none() && !no_auth {
            return Err(fault!(
                Usage, "anyone who can reach {listen} could write to the database";
                "pass --api-key KEY:rw or --webhook-secret, or --no-auth to take events from anyone"
            ));
        }
        Ok(Auth { is_loopback, keys, webhook, no_auth, hosts })
    }

    /// Keeps web pages out: they can make a browser post anywhere, and can point their own name at loopback.
    pub fn check_origin(&self, request: &Request) -> Result<(), Refusal> {
        if request.header("Origin").is_some() {
            return Err(Refusal::new(403, "requests from a web page, which have an Origin, are refused"));
        }
        let Some(host) = request.header("Host").filter(|_| self.is_loopback) else { return Ok(()) };
        let with_port = host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
        let name = with_port.map_or(host, |(name, _)| name);
        let is_own = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name));
        match is_own {
            true => Ok(()),
            false => Err(Refusal::new(403, "the Host is not this server's; behind a proxy, name it with --allow-host")),
        }
    }

    /// Whether the request's key may write, if it has a valid one.
    fn key_of(&self, request: &Request) -> Option<bool> {
        let bearer = || {
            let (scheme, token) = request.header("Authorization")?.split_once(' ')?;
            // Debezium's JWT mode sends a colon after the scheme.
            scheme.trim_end_matches(':').eq_ignore_ascii_case("bearer").then_some(token.trim())
        };
        let sent = hash(request.header("X-API-Key").or_else(bearer)?);
        self.keys.iter().filter(|(key, _)| key.as_ref().ct_eq(sent.as_ref()).into()).map(|(_, writes)| *writes).max()
    }

    pub fn check_read(&self, request: &Request) -> Result<(), Refusal> {
        match self.keys.is_empty() {
            true if self.is_loopback => Ok(()),
            true => {
                Err(Refusal::new(401, "reading needs an API key, and the server has none; start it with --api-key"))
            }
            false => self.key_of(request).map(drop).ok_or_else(no_key),
        }
    }

    pub fn check_write(&self, request: &Request) -> Result<Pass, Refusal> {
        match self.key_of(request) {
            Some(true) => Ok(Pass::Granted),
            _ if self.no_auth || (self.keys.is_empty() && self.webhook.is_none()) => Ok(Pass::Granted),
            _ if self.webhook.is_some() && request.header("webhook-signature").is_some() => Ok(Pass::IfSigned),
            Some(false) => Err(Refusal::new(403, "API key does not allow write access")),
            None if self.keys.is_empty() => Err(Refusal::new(401, "the request has no webhook-signature")),
            None => Err(no_key()),
        }
    }

    /// Returns the request's id if one of its signatures is right.
    pub fn check_signature<'r>(&self, request: &'r Request, body: &[u8]) -> Result<&'r str, Refusal> {
        let header = |name| request.header(name).ok_or_else(|| Refusal::new(401, format!("the request has no {name}")));
        let (id, time, signatures) =
            (header("webhook-id")?, header("webhook-timestamp")?, header("webhook-signature")?);
        let mut signing = hmac::Context::with_key(self.webhook.as_ref().ok_or_else(no_key)?);
        [id.as_bytes(), b".", time.as_bytes(), b".", body].into_iter().for_each(|part| signing.update(part));
        let right = format!("v1,{}", base64_simd::STANDARD.encode_to_string(signing.sign()));
        if !signatures.split(' ').any(|sent| sent.as_bytes().ct_eq(right.as_bytes()).into()) {
            return Err(Refusal::new(401, "the webhook-signature is wrong"));
        }
        match time.parse::<i64>().is_ok_and(|time| time.abs_diff(chrono::Utc::now().timestamp()) <= TOLERANCE_SECONDS) {
            true => Ok(id),
            false => Err(Refusal::new(401, "the webhook-timestamp is more than five minutes from the server's clock")),
        }
    }
}

fn no_key() -> Refusal {
    Refusal::new(401, "the request has no valid API key in X-API-Key or Authorization: Bearer")
}
