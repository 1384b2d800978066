//! The connection, requests to JetStream, and their errors.

use std::path::PathBuf;
use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, Message, ServerAddr};
use bytes::Bytes;
use ferrybus_adapter_kit::{TlsClient, TlsFiles};
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

/// A request that the user has no right to make gets no answer at all.
const NO_ANSWER: &str = "NATS did not answer; the log says if it refused a permission";
const TIMEOUT: Duration = Duration::from_secs(9);

/// It replaces a client that has lost its connection. So calls fail at once, and each new connection
/// reads the certificates and credentials again.
pub(crate) struct Connection {
    servers: Vec<ServerAddr>,
    login: String,
    creds: Option<PathBuf>,
    tls: TlsClient,
    requires_tls: bool,
    current: Mutex<Option<(Client, CancellationToken)>>,
}

pub(crate) fn failed(kind: ErrorKind, cause: impl Into<BoxError>) -> Error {
    let cause = cause.into();
    Error::new(kind, format!("NATS: {cause}")).with_source(cause)
}

pub(crate) fn unavailable(cause: impl Into<BoxError>) -> Error {
    failed(ErrorKind::Unavailable, cause)
}

/// Reads the error in an answer of JetStream, if there is one.
pub(crate) fn check(answer: &Message) -> Result<()> {
    #[derive(Deserialize)]
    struct Answer {
        error: Option<Value>,
    }
    if answer.status.is_some() {
        return Err(unavailable("no stream answers; it is missing, or has no leader just now"));
    }
    let answer = serde_json::from_slice::<Answer>(&answer.payload);
    let Some(error) = answer.map_err(|it| failed(ErrorKind::Other, it))?.error else {
        return Ok(());
    };
    let kind = match (error["code"].as_u64(), error["err_code"].as_u64()) {
        (Some(404), _) => ErrorKind::NotFound,
        // The name is taken, or the expected version is not the last.
        (_, Some(10058 | 10148 | 10071 | 10164)) => ErrorKind::Conflict,
        (_, Some(10054 | 10097)) => ErrorKind::TooLarge,
        (_, Some(10002 | 10077)) => ErrorKind::Overloaded,
        (_, Some(10039 | 10076)) => ErrorKind::Config,
        (Some(429 | 500..), _) => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    };
    Err(failed(kind, error["description"].as_str().unwrap_or_default()))
}

impl Connection {
    pub fn new(url: &mut BrokerUrl) -> Result<Self> {
        url.without_options()?;
        let (login, hosts) = url.address().rsplit_once('@').unwrap_or(("", url.address()));
        let servers =
            hosts.trim_end_matches('/').split(',').map(str::parse).collect::<Result<_, _>>();
        Ok(Self {
            servers: servers.map_err(|_| errors::bad_url("write each server as HOST:PORT"))?,
            login: login.to_owned(),
            creds: url.take("creds")?,
            tls: TlsClient::new(TlsFiles::take(url, "natss")?),
            requires_tls: url.scheme() == "natss",
            current: Mutex::default(),
        })
    }

    async fn connect(&self, lost: CancellationToken) -> Result<Client> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options = match (&self.creds, self.login.split_once(':')) {
            (Some(path), _) => {
                ConnectOptions::with_credentials_file(path).await.map_err(|cause| {
                    errors::bad_url(format_args!(
                        "option `creds`: cannot use its file: {}",
                        cause.kind()
                    ))
                })?
            }
            (_, Some((user, password))) => {
                ConnectOptions::with_user_and_password(decode(user), decode(password))
            }
            _ if self.login.is_empty() => ConnectOptions::new(),
            _ => ConnectOptions::with_token(decode(&self.login)),
        };
        let hear = move |event| {
            match event {
                Event::Disconnected | Event::Closed => lost.cancel(),
                Event::ServerError(error) => tracing::warn!(%error, "NATS refused something"),
                _ => {}
            }
            std::future::ready(())
        };
        let options = options
            .event_callback(hear)
            .ignore_discovered_servers()
            .max_reconnects(self.servers.len());
        let options = options.connection_timeout(TIMEOUT / 3).ping_interval(TIMEOUT / 3);
        let open = async |options: ConnectOptions| {
            options.connect(&self.servers).await.map_err(|cause| match cause.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    failed(ErrorKind::Denied, cause)
                }
                ConnectErrorKind::Tls if !self.requires_tls => {
                    errors::bad_url("the server requires TLS; use `natss://`")
                }
                _ if ferrybus_adapter_kit::is_certificate_error(&cause) => {
                    failed(ErrorKind::Denied, cause)
                }
                _ => unavailable(cause),
            })
        };
        match self.requires_tls {
            true => self.tls.connect(|tls| open(options.tls_client_config((*tls).clone()))).await,
            // With no settings of ours, the client would panic in a program with two rustls providers.
            false => {
                open(options.tls_client_config(TlsClient::trusting_nobody()).tls_optional()).await
            }
        }
    }

    /// Runs `work` until it ends, the connection is lost or the time is up.
    pub async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Client) -> F,
    ) -> Result<T> {
        let working = async {
            let mut current = self.current.lock().await;
            let (client, lost) = match current.take().filter(|(_, lost)| !lost.is_cancelled()) {
                Some(live) => current.insert(live).clone(),
                None => {
                    let lost = CancellationToken::new();
                    current.insert((self.connect(lost.clone()).await?, lost)).clone()
                }
            };
            drop(current);
            let outcome = lost.run_until_cancelled(work(client)).await;
            outcome.unwrap_or_else(|| Err(unavailable("the connection was lost")))
        };
        let outcome = tokio::time::timeout(TIMEOUT, working).await;
        outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Timeout, NO_ANSWER)))
    }

    /// Calls JetStream's API. `body` is null if there is none.
    pub async fn api(&self, action: String, body: Value) -> Result<Value> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let subject = format!("$JS.API.{action}");
        let answer =
            self.call(async |client| client.request(subject, body).await.map_err(unavailable));
        let answer = answer.await?;
        check(&answer).and(serde_json::from_slice(&answer.payload).map_err(unavailable))
    }

    pub async fn close(&self) {
        self.current.lock().await.take();
    }
}
