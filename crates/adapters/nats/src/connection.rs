//! The connection, requests to JetStream, and their errors.

use std::path::PathBuf;
use std::time::Duration;

use async_nats::ConnectErrorKind::{Authentication, AuthorizationViolation};
use async_nats::{Client, ConnectError, ConnectOptions, Event, Message, ServerAddr};
use bytes::Bytes;
use ferrybus_adapter_kit::{Disconnect, Reconnecting, TlsClient, TlsFiles, is_certificate_error};
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::broadcast;

const TIMEOUT: Duration = Duration::from_secs(9);

pub(crate) struct Connection {
    servers: Vec<ServerAddr>,
    login: String,
    creds: Option<PathBuf>,
    tls: TlsClient,
    requires_tls: bool,
    /// The errors that the server sends by themselves.
    complaints: broadcast::Sender<String>,
    pub client: Reconnecting<Client>,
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
            complaints: broadcast::Sender::new(256),
            client: Reconnecting::new(TIMEOUT),
        })
    }

    async fn connect(&self, lost: Disconnect) -> Result<Client> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let bad_file = |_| errors::bad_url("option `creds`: no credentials file can be read there");
        let options = ConnectOptions::new().max_reconnects(self.servers.len());
        let options = match (&self.creds, self.login.split_once(':')) {
            (Some(path), _) => options.credentials_file(path).await.map_err(bad_file)?,
            (_, Some((user, secret))) => options.user_and_password(decode(user), decode(secret)),
            _ if self.login.is_empty() => options,
            _ => options.token(decode(&self.login)),
        };
        let complaints = self.complaints.clone();
        let hear = move |event| {
            match event {
                Event::Disconnected | Event::Closed => lost.notify(),
                Event::ServerError(error) => drop(complaints.send(error.to_string())),
                _ => {}
            }
            std::future::ready(())
        };
        let options = options.event_callback(hear).ignore_discovered_servers();
        let options = options.connection_timeout(TIMEOUT / 3).ping_interval(TIMEOUT / 3);
        let refusal = |cause: ConnectError| match cause.kind() {
            Authentication | AuthorizationViolation => failed(ErrorKind::Denied, cause),
            _ if !is_certificate_error(&cause) => unavailable(cause),
            _ if self.requires_tls => failed(ErrorKind::Denied, cause),
            _ => errors::bad_url("the server needs TLS; use `natss://`"),
        };
        let open = async |it: ConnectOptions| it.connect(&self.servers).await.map_err(refusal);
        match self.requires_tls {
            true => self.tls.connect(|tls| open(options.tls_client_config((*tls).clone()))).await,
            // With no settings of ours, the client would panic in a program with two rustls providers.
            false => {
                open(options.tls_client_config(TlsClient::trusting_nobody()).tls_optional()).await
            }
        }
    }

    /// `work` publishes to subjects that start with `subject`, or to that alone if it ends with `"`.
    pub async fn call<T, F>(&self, subject: &str, work: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut complaints = self.complaints.subscribe();
        // A missing right gets no answer and no code, but only a complaint that quotes the subject.
        let refusal = async {
            loop {
                let text = complaints.recv().await.unwrap_or_default();
                if text.contains(&format!("\"{subject}")) || text.contains("\"_INBOX.") {
                    return Err(failed(ErrorKind::Denied, text));
                }
            }
        };
        tokio::select! {
            result = self.client.call(|lost| self.connect(lost), work) => result,
            refused = refusal => refused,
        }
    }

    /// Calls JetStream's API. `body` is null if there is none.
    pub async fn api(&self, action: String, body: Value) -> Result<Value> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let subject = format!("$JS.API.{action}");
        let ask = async |it: Client| it.request(subject.clone(), body).await.map_err(unavailable);
        let answer = self.call(&format!("{subject}\""), ask).await?;
        check(&answer).and(serde_json::from_slice(&answer.payload).map_err(unavailable))
    }
}
