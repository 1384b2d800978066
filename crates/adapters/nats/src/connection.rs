//! The connection, requests to JetStream, and their errors.

use std::path::PathBuf;
use std::time::Duration;

use async_nats::ConnectErrorKind::{Authentication, AuthorizationViolation};
use async_nats::{Client, ConnectError, ConnectOptions, Event, HeaderMap, Message, ServerAddr};
use bytes::Bytes;
use ferrybus_adapter_kit::{Disconnect, Reconnecting, TlsClient, is_certificate_error};
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use serde_json::Value;
use tokio::sync::broadcast;

const TIMEOUT: Duration = Duration::from_secs(9);

pub(crate) struct Connection {
    servers: Vec<ServerAddr>,
    login: Option<(String, Option<String>)>,
    creds: Option<PathBuf>,
    tls: Option<TlsClient>,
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

/// Whether a subject fits a filter, which may have wildcards.
pub(crate) fn covers(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    let fits = |part| tokens.next().is_some_and(|it| [it, "*", ">"].contains(&part));
    filter.split('.').all(fits) && (filter.ends_with('>') || tokens.next().is_none())
}

/// Reads an answer of JetStream, or the error in it.
pub(crate) fn parse(answer: &Message) -> Result<Value> {
    if answer.status.is_some() {
        return Err(unavailable("no stream answers; it is missing, or has no leader just now"));
    }
    let unreadable = |cause| failed(ErrorKind::Other, cause);
    let answer: Value = serde_json::from_slice(&answer.payload).map_err(unreadable)?;
    let Some(error) = answer.get("error") else { return Ok(answer) };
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
        let servers = url.hosts().split(',').map(str::parse).collect::<Result<_, _>>();
        Ok(Self {
            servers: servers.map_err(|_| errors::bad_url("write each server as HOST:PORT"))?,
            login: url.login(),
            creds: url.take("creds")?,
            tls: TlsClient::take(url, "natss")?,
            complaints: broadcast::Sender::new(256),
            client: Reconnecting::new(TIMEOUT),
        })
    }

    async fn connect(&self, lost: Disconnect) -> Result<Client> {
        let bad_file = |_| errors::bad_url("option `creds`: no credentials file can be read there");
        let options = ConnectOptions::new().max_reconnects(self.servers.len());
        let options = match (&self.creds, self.login.clone()) {
            (Some(path), _) => options.credentials_file(path).await.map_err(bad_file)?,
            (_, Some((user, Some(password)))) => options.user_and_password(user, password),
            (_, Some((token, None))) => options.token(token),
            (_, None) => options,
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
            _ if self.tls.is_some() => failed(ErrorKind::Denied, cause),
            _ => errors::bad_url("the server needs TLS; use `natss://`"),
        };
        let open = async |it: ConnectOptions| it.connect(&self.servers).await.map_err(refusal);
        if let Some(tls) = &self.tls {
            return tls.connect(|config| open(options.tls_client_config((*config).clone()))).await;
        }
        // With no settings of ours, the client would panic in a program with two rustls providers.
        open(options.tls_client_config(TlsClient::trusting_nobody()).tls_optional()).await
    }

    pub async fn hold(&self) -> Result<(Client, Disconnect)> {
        self.client.hold(|lost| self.connect(lost)).await
    }

    /// `filter` covers the subjects that `work` publishes to.
    pub async fn call<T, F>(&self, filter: &str, work: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut complaints = self.complaints.subscribe();
        // A missing right gets no answer and no code, but only a complaint that quotes the subject.
        let refusal = async {
            loop {
                let text = complaints.recv().await.unwrap_or_default();
                if text.split('"').any(|it| covers(filter, it) || covers("_INBOX.>", it)) {
                    return Err(failed(ErrorKind::Denied, text));
                }
            }
        };
        tokio::select! {
            result = self.client.call(|lost| self.connect(lost), work) => result,
            refused = refusal => refused,
        }
    }

    pub async fn request(&self, subject: String, headers: HeaderMap, body: Bytes) -> Result<Value> {
        let ask = async |client: Client| {
            client.request_with_headers(subject.clone(), headers, body).await.map_err(unavailable)
        };
        parse(&self.call(&subject, ask).await?)
    }

    /// Calls JetStream's API. `body` is null if there is none.
    pub async fn api(&self, action: &str, body: Value) -> Result<Value> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        self.request(format!("$JS.API.{action}"), HeaderMap::new(), body).await
    }
}
