//! HTTP, and the care that tiny_http needs: it has no limits or timeouts, and takes a cut-off body for a whole one.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::net::sockopt::{self, Timeout};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tiny_http::{Header, Response, Server, SslConfig, StatusCode};

use crate::report::{self, Blame};
use crate::{fault, limits, lock, stop};

/// A connection on which nothing moves for this long is closed.
const SILENCE: Duration = Duration::from_secs(60);

/// The most requests in hand at once. Each has a thread.
const MAX_REQUESTS: usize = 1024;

/// How long a stopping server waits for the requests that it has begun.
const GRACE: Duration = Duration::from_secs(5);

/// An answer other than 200.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    pub message: String,
    /// The message is a library's, and may quote a row.
    is_foreign: bool,
}

impl Refusal {
    pub fn new(status: u16, message: impl Into<String>) -> Refusal {
        Refusal { status, message: message.into(), is_foreign: false }
    }

    pub fn stopping() -> Refusal {
        Refusal::new(503, "the server is stopping")
    }

    pub fn with_status(self, status: u16) -> Refusal {
        Refusal { status, ..self }
    }

    /// The message up to where it might quote a value.
    pub fn for_log(&self) -> &str {
        if self.is_foreign { self.message.split(['"', '\'', '\n']).next().unwrap_or_default() } else { &self.message }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.for_log())
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Refusal {
        let message = report::one_line(&error);
        let status = match report::blame(&error) {
            Blame::Size => 413,
            // Neither engine's errors have a type for this.
            Blame::Surroundings if !message.contains("Constraint Error") && !message.contains("constraint failed") => {
                503
            }
            _ => 400,
        };
        Refusal { status, message, is_foreign: !error.is::<report::Fault>() }
    }
}

pub struct Reply {
    pub status: u16,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn json(value: &serde_json::Value) -> Reply {
        Reply { status: 200, content_type: "application/json", body: value.to_string().into() }
    }

    pub fn text(status: u16, text: &str) -> Reply {
        Reply { status, content_type: "text/plain; charset=utf-8", body: text.into() }
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Reply {
        Reply { status: refusal.status, ..Reply::json(&serde_json::json!({"message": refusal.message})) }
    }
}

/// Bounds the bytes of all the requests in hand together.
pub struct Budget {
    request_bytes: usize,
    used: AtomicUsize,
}

/// A request's share of the budget, which it holds until it has been answered.
pub struct Share<'a> {
    budget: &'a Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(request_bytes: usize) -> Budget {
        Budget { request_bytes, used: AtomicUsize::new(0) }
    }

    pub fn share(&self) -> Share<'_> {
        Share { budget: self, bytes: 0 }
    }
}

impl Share<'_> {
    /// Makes room for `more` bytes of something that has `had` so far.
    pub fn grow(&mut self, what: &str, had: usize, more: usize) -> Result<()> {
        let Budget { request_bytes, used } = self.budget;
        self.check(what, had + more)?;
        self.bytes += more;
        if used.fetch_add(more, Ordering::Relaxed) + more > 3 * *request_bytes.max(&limits::REQUEST_BYTES) {
            return Err(
                fault!(Surroundings, "the requests in hand take all the memory that is allowed"; "send this one again"),
            );
        }
        Ok(())
    }

    fn check(&self, what: &str, bytes: usize) -> Result<()> {
        let limit = indicatif::HumanBytes(self.budget.request_bytes as u64);
        anyhow::ensure!(
            bytes <= self.budget.request_bytes,
            fault!(Size, "{what} is larger than the limit of {limit}"; "make it smaller, or raise --max-request-size")
        );
        Ok(())
    }

    /// Room is taken as the bytes come, so that a stalled sender holds no more than it has sent.
    fn read(&mut self, mut source: impl Read, failure: &str) -> Result<Vec<u8>> {
        const STEP_BYTES: usize = limits::MIB / 4;
        let mut bytes = Vec::with_capacity(4096);
        loop {
            let step = source.by_ref().take(STEP_BYTES as u64).read_to_end(&mut bytes);
            let count = step.map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => fault!(Input, "{failure}: nothing came for {SILENCE:?}"),
                _ => fault!(Input, "{failure}: {error}"),
            })?;
            self.grow("the request", bytes.len() - count, count)?;
            if count < STEP_BYTES {
                return Ok(bytes);
            }
        }
    }

    /// The body without its `Content-Encoding`.
    pub fn unpack(&mut self, request: &Request, body: Vec<u8>) -> Result<Vec<u8>> {
        const FAILURE: &str = "the body cannot be decompressed";
        match request.header("Content-Encoding").map(str::to_ascii_lowercase).as_deref() {
            None | Some("identity") => Ok(body),
            Some("gzip" | "x-gzip") => self.read(flate2::bufread::MultiGzDecoder::new(&body[..]), FAILURE),
            Some("zstd") => self.read(zstd::Decoder::with_buffer(&body[..])?, FAILURE),
            Some(other) => {
                Err(fault!(Input, "the Content-Encoding {other:?} is not supported"; "use gzip, zstd or none"))
            }
        }
    }
}

pub struct Request {
    inner: tiny_http::Request,
    is_read: bool,
}

impl Request {
    pub fn method(&self) -> &str {
        self.inner.method().as_str()
    }

    pub fn path(&self) -> &str {
        self.inner.url().split('?').next().unwrap_or_default()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        let pairs = self.inner.url().split_once('?')?.1.split('&');
        pairs
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .find(|(own, _)| *own == name)
            .map(|(_, value)| value)
    }

    /// The last of its name, since Debezium before 3.4 repeats the headers of all its earlier requests.
    pub fn header(&self, name: &'static str) -> Option<&str> {
        self.inner.headers().iter().rfind(|header| header.field.equiv(name)).map(|header| header.value.as_str())
    }

    /// In lower case and without its parameters.
    pub fn content_type(&self) -> Option<String> {
        Some(self.header("Content-Type")?.split(';').next()?.trim().to_ascii_lowercase())
    }

    /// Java offers HTTP/2 so with every request, and tiny_http then hands over the bare socket.
    fn offers_upgrade(&self) -> bool {
        let connection = self.inner.headers().iter().find(|header| header.field.equiv("Connection"));
        connection.is_some_and(|header| header.value.as_str().to_ascii_lowercase().contains("upgrade"))
    }

    fn is_chunked(&self) -> bool {
        self.header("Transfer-Encoding").is_some()
    }

    /// The whole body as it was sent.
    pub fn body(&mut self, share: &mut Share) -> Result<Vec<u8>> {
        const FAILURE: &str = "the body was cut off";
        let length = self.inner.body_length().unwrap_or(0);
        share.check("the request", length)?;
        self.is_read = true;
        let body = match (self.is_chunked(), self.offers_upgrade()) {
            (true, true) => share.read(chunked_transfer::Decoder::new(self.inner.as_reader()), FAILURE),
            (true, false) => share.read(self.inner.as_reader(), FAILURE),
            (false, _) => share.read(self.inner.as_reader().take(length as u64), FAILURE),
        }?;
        anyhow::ensure!(body.len() >= length, fault!(Input, "{FAILURE} after {} of its {length} bytes", body.len()));
        Ok(body)
    }

    fn respond(mut self, Reply { status, content_type, mut body }: Reply) -> io::Result<()> {
        let mut headers = vec![("Content-Type", content_type), ("X-Content-Type-Options", "nosniff")];
        headers.extend((status == 401).then_some(("WWW-Authenticate", "Bearer")));
        headers.extend((status == 503).then_some(("Retry-After", "1")));
        let must_close = self.offers_upgrade() || (self.is_chunked() && status != 200);
        if !must_close {
            let header = |(name, value): (&str, &str)| Header::from_bytes(name, value).expect("it is ASCII");
            let headers = headers.into_iter().map(header).collect();
            let response = Response::new(StatusCode(status), headers, &body[..], Some(body.len()), None);
            return self.inner.respond(response.with_chunked_threshold(usize::MAX));
        }
        // Closing on bytes that have not been read resets the connection, and the answer may be lost with it.
        let unread = self.inner.body_length().filter(|_| !self.is_read && self.header("Expect").is_none());
        if let Some(length) = unread.filter(|length| *length <= 16 * limits::MIB) {
            io::copy(&mut self.inner.as_reader().take(length as u64), &mut io::sink())?;
        }
        // This connection cannot be used again, which tiny_http would not let the answer say.
        let mut head = format!("HTTP/1.1 {status} {}\r\n", StatusCode(status).default_reason_phrase());
        head.extend(headers.iter().flat_map(|(name, value)| [*name, ": ", *value, "\r\n"]));
        head += &format!("Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        body.splice(..if self.method() == "HEAD" { body.len() } else { 0 }, head.into_bytes());
        let mut writer = self.inner.into_writer();
        writer.write_all(&body).and_then(|()| writer.flush())
    }
}

pub struct Tls(SslConfig);

impl Tls {
    pub fn read(certificate: &Path, key: &Path) -> Result<Tls> {
        let pem = |path: &Path, labels: &[&str], hint: &str| -> Result<Vec<u8>> {
            let text = crate::config::read_text(path)?;
            let holds = labels.iter().any(|label| text.contains(&format!("-----BEGIN {label}-----")));
            anyhow::ensure!(holds, fault!(Input, "{} has no PEM block named {}", path.display(), labels[0]; "{hint}"));
            Ok(text.into())
        };
        Ok(Tls(SslConfig {
            certificate: pem(certificate, &["CERTIFICATE"], "check --tls-cert")?,
            // tiny_http panics on a key of any other form.
            private_key: pem(
                key,
                &["PRIVATE KEY", "RSA PRIVATE KEY"],
                "convert it with: openssl pkcs8 -topk8 -nocrypt",
            )?,
        }))
    }
}

pub struct Listener {
    server: Server,
    address: SocketAddr,
    pub url: String,
}

type Handler = dyn Fn(&mut Request) -> Reply + Send + Sync;

/// The threads that take requests. There is always one more than the requests in hand, so none waits for another.
pub struct Workers {
    listener: Listener,
    handle: Box<Handler>,
    threads: AtomicUsize,
    in_hand: AtomicUsize,
    failure: Mutex<Option<io::Error>>,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<Tls>) -> Result<Listener> {
        let socket = TcpListener::bind(address).map_err(
            |error| fault!(Surroundings, "cannot listen on {address}: {error}"; "choose another address or port"),
        )?;
        // Connections inherit these, which is the only way to set them.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, SILENCE)?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(SILENCE))?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(SILENCE))?;
        rustix::net::listen(&socket, MAX_REQUESTS as i32)?;
        // Running out of descriptors ends tiny_http's accepting for good.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let address = socket.local_addr()?;
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        crate::choose_tls_provider();
        let server = Server::from_listener(socket, tls.map(|tls| tls.0));
        let server = server.map_err(|error| fault!(Input, "cannot use the TLS certificate and key: {error}"))?;
        // The timeout for reading holds for accepting too, and would end that on an idle server.
        crate::spawn("knock", move || {
            while !stop::requested() {
                std::thread::sleep(SILENCE / 6);
                let _ = TcpStream::connect_timeout(&address, SILENCE / 6);
            }
        })?;
        Ok(Listener { server, address, url })
    }

    pub fn serve(self, handle: impl Fn(&mut Request) -> Reply + Send + Sync + 'static) -> Result<Arc<Workers>> {
        let (threads, in_hand) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let workers =
            Arc::new(Workers { listener: self, handle: Box::new(handle), threads, in_hand, failure: None.into() });
        workers.add().map(|()| workers)
    }
}

impl Workers {
    fn add(self: &Arc<Self>) -> Result<()> {
        let own = self.clone();
        self.threads.fetch_add(1, Ordering::SeqCst);
        crate::spawn("request", move || own.work()).map(drop).inspect_err(|_| {
            self.threads.fetch_sub(1, Ordering::SeqCst);
        })
    }

    fn work(self: Arc<Self>) {
        loop {
            let mut request = match self.listener.server.recv() {
                Ok(inner) => Request { inner, is_read: false },
                Err(error) => {
                    *lock(&self.failure) = Some(error);
                    return stop::request();
                }
            };
            let in_hand = self.in_hand.fetch_add(1, Ordering::SeqCst) + 1;
            let has_spare = in_hand < self.threads.load(Ordering::SeqCst);
            let reply = match has_spare || (in_hand <= MAX_REQUESTS && self.add().is_ok()) {
                true => (self.handle)(&mut request),
                false => Refusal::new(503, "too many requests are in hand; send this one again").into(),
            };
            // A client that has gone needs no answer.
            let _ = request.respond(reply);
            self.in_hand.fetch_sub(1, Ordering::SeqCst);
        }
    }

    /// Waits a while for the requests in hand to be answered.
    pub fn drain(&self, patience: Option<Duration>) {
        let started = Instant::now();
        while self.in_hand.load(Ordering::SeqCst) > 0 && started.elapsed() < patience.unwrap_or(GRACE) {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Whether the stop that has been requested is the listener's own failure.
    pub fn outcome(&self) -> Result<()> {
        let failure = lock(&self.failure).take().map_or(Ok(()), |error| Err(anyhow!(error)));
        failure.with_context(|| format!("cannot accept connections on {}", self.listener.address))
    }
}
