//! A schema registry, through Confluent's HTTP API.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

use crate::decode::{AvroSchema, Registry};
use crate::{fault, limits, lock};

/// The pauses before each further attempt.
const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1800)];
const MAX_SCHEMA_BYTES: u64 = 16 * limits::MIB as u64;
const MAX_REFERENCES: usize = 1000;

#[derive(Clone)]
pub struct RegistryOptions {
    /// It may hold `user:password@`.
    pub url: String,
    /// `user:password`
    pub basic_auth: Option<String>,
    pub token: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// For one attempt.
    pub timeout: Duration,
}

impl RegistryOptions {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

    pub fn new(url: &str) -> RegistryOptions {
        RegistryOptions {
            url: url.to_owned(),
            basic_auth: None,
            token: None,
            ca_file: None,
            timeout: Self::DEFAULT_TIMEOUT,
        }
    }
}

pub struct HttpRegistry {
    agent: ureq::Agent,
    /// With no credentials, so that it can be shown.
    url: String,
    authorization: Option<String>,
    by_id: Mutex<HashMap<u32, Arc<AvroSchema>>>,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    format: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    subject: String,
    version: serde_json::Value,
}

impl HttpRegistry {
    pub fn new(options: &RegistryOptions) -> Result<HttpRegistry> {
        let Some((scheme @ ("http" | "https"), rest)) = options.url.split_once("://") else {
            return Err(
                fault!(Usage, "the registry's URL starts with neither http:// nor https://"; "write it as http://localhost:8081"),
            );
        };
        let (in_url, rest) =
            rest.rsplit_once('@').map_or((None, rest), |(credentials, rest)| (Some(credentials), rest));
        let basic = in_url
            .map(|text| percent_decode_str(text).collect())
            .or(options.basic_auth.clone().map(String::into_bytes));
        let basic = basic.map(|bytes: Vec<u8>| format!("Basic {}", base64_simd::STANDARD.encode_to_string(bytes)));
        let authorization = options.token.as_ref().map(|token| format!("Bearer {}", token.trim())).or(basic);

        crate::choose_tls_provider();
        let mut tls = TlsConfig::builder();
        let roots: Vec<Certificate> = match &options.ca_file {
            Some(path) => {
                let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
                let certificate =
                    |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
                let roots: Vec<_> = ureq::tls::parse_pem(&pem).filter_map(certificate).collect();
                anyhow::ensure!(!roots.is_empty(), fault!(Input, "{} holds no PEM certificate", path.display()));
                roots
            }
            None if scheme == "https" => rustls_native_certs::load_native_certs()
                .certs
                .iter()
                .map(|der| Certificate::from_der(der).to_owned())
                .collect(),
            None => Vec::new(),
        };
        if !roots.is_empty() {
            tls = tls.root_certs(RootCerts::new_with_certs(&roots));
        }
        // A redirect could take the credentials elsewhere.
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).max_redirects_will_error(false);
        let agent = config.timeout_global(Some(options.timeout)).tls_config(tls.build()).build().into();
        Ok(HttpRegistry {
            agent,
            url: format!("{scheme}://{}", rest.trim_end_matches('/')),
            authorization,
            by_id: Mutex::default(),
        })
    }

    fn attempt(&self, path: &str) -> Result<(u16, Vec<u8>), ureq::Error> {
        let mut request = self
            .agent
            .get(format!("{}{path}", self.url))
            .header("Accept", "application/vnd.schemaregistry.v1+json, application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let mut response = request.call()?;
        Ok((response.status().as_u16(), response.body_mut().with_config().limit(MAX_SCHEMA_BYTES).read_to_vec()?))
    }

    fn get(&self, path: &str) -> Result<Registered> {
        let (url, mut pauses) = (&self.url, RETRY_PAUSES.iter());
        loop {
            let problem = match self.attempt(path) {
                Ok((200, body)) => {
                    return serde_json::from_slice(&body).map_err(
                        |_| fault!(Surroundings, "{url}{path} did not answer with a schema"; "check --registry"),
                    );
                }
                Ok((status @ (401 | 403), _)) => {
                    return Err(fault!(
                        Surroundings, "the registry {url} answered {status}";
                        "put user:password in $CDC_REGISTRY_AUTH, or a bearer token in $CDC_REGISTRY_TOKEN"
                    ));
                }
                Ok((404, _)) if path == "/schemas/ids/0" => {
                    return Err(
                        fault!(Input, "a frame names schema 0, as Apicurio's 8-byte ids would"; "set apicurio.registry.as-confluent=true"),
                    );
                }
                // The wrong registry would answer so for every event, so this is no reason to reject one.
                Ok((404, _)) => {
                    return Err(
                        fault!(Input, "the registry {url} has nothing at {path}"; "check that it is the one that the producer uses"),
                    );
                }
                Ok((status @ (408 | 429 | 500..), _)) => format!("it answered {status}"),
                Ok((status, _)) => {
                    return Err(
                        fault!(Surroundings, "the registry {url} answered {status} for {path}"; "check --registry"),
                    );
                }
                Err(error) => error.to_string(),
            };
            match pauses.next().filter(|_| !crate::stop::requested()) {
                Some(pause) => std::thread::sleep(*pause),
                None => {
                    return Err(fault!(
                        Surroundings, "cannot get {path} from the registry {url}: {problem}";
                        "check that it is up and --registry is right; for a private certificate pass --registry-ca"
                    ));
                }
            }
        }
    }

    /// Gathers what `schema` refers to, each after what it refers to in turn.
    fn gather(&self, schema: &Registered, asked: &mut Vec<String>, texts: &mut Vec<String>) -> Result<()> {
        for Reference { subject, version } in schema.references.iter().flatten() {
            let encode = |text: &str| {
                utf8_percent_encode(text, NON_ALPHANUMERIC)
                    .to_string()
                    .replace("%2D", "-")
                    .replace("%2E", ".")
                    .replace("%5F", "_")
            };
            let version = version.as_str().map_or(version.to_string(), str::to_owned);
            let path = format!("/subjects/{}/versions/{}", encode(subject), encode(&version));
            if !asked.contains(&path) {
                anyhow::ensure!(
                    asked.len() < MAX_REFERENCES,
                    fault!(Input, "a schema refers to more than {MAX_REFERENCES} others")
                );
                asked.push(path.clone());
                let referred = self.get(&path)?;
                self.gather(&referred, asked, texts)?;
                texts.push(referred.schema);
            }
        }
        Ok(())
    }
}

impl Registry for HttpRegistry {
    fn schema(&self, id: u32) -> Result<Arc<AvroSchema>> {
        if let Some(known) = lock(&self.by_id).get(&id) {
            return Ok(known.clone());
        }
        let (registered, mut references) = (self.get(&format!("/schemas/ids/{id}"))?, Vec::new());
        if let Some(format) = registered.format.as_ref().filter(|format| *format != "AVRO") {
            return Err(
                fault!(Input, "schema {id} is {format:?}, not Avro"; "have the connector write Avro or plain JSON"),
            );
        }
        self.gather(&registered, &mut Vec::new(), &mut references)?;
        let schema =
            Arc::new(AvroSchema::parse(&registered.schema, &references).with_context(|| format!("schema {id}"))?);
        Ok(lock(&self.by_id).entry(id).or_insert(schema).clone())
    }
}
