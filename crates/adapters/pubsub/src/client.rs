//! The clients, their credentials, and their errors in our terms.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{is_endpoint, is_loopback};
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use google_cloud_auth::credentials::{self, anonymous};
use google_cloud_gax::error::rpc::Code;
use google_cloud_gax::retry_policy::NeverRetry;
use google_cloud_pubsub::client::{SubscriptionAdmin, TopicAdmin};
use http::Uri;

use crate::publisher::Publisher;
use crate::puller::Puller;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// Google takes seconds to create a resource.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(15);
const GOOGLE: &str = "https://pubsub.googleapis.com";

pub(crate) struct Clients {
    pub project: String,
    pub is_emulator: bool,
    pub topics: TopicAdmin,
    pub subscriptions: SubscriptionAdmin,
    pub publisher: Publisher,
    pub puller: Puller,
}

impl Clients {
    /// Takes the URL's last option.
    pub async fn connect(url: &mut BrokerUrl) -> Result<Self> {
        let project = url.address().trim_end_matches('/').to_owned();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
        if !project.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !project.chars().all(is_plain)
        {
            return Err(errors::bad_url("name a project, as in `pubsub://my-project`"));
        }
        let emulator = std::env::var("PUBSUB_EMULATOR_HOST").ok().filter(|host| !host.is_empty());
        let endpoint = url.take("endpoint")?.or(emulator.map(|host| format!("http://{host}")));
        let endpoint = endpoint.as_deref().unwrap_or(GOOGLE).parse().ok().filter(is_endpoint).ok_or_else(|| {
            errors::bad_url("`endpoint` must be `http://HOST:PORT` or `https://HOST`, and PUBSUB_EMULATOR_HOST `HOST:PORT`")
        })?;
        url.finish()?;
        let connecting = async {
            let clients = Self::open(project, &endpoint).await?;
            clients.ping().await.map(|()| clients)
        };
        let connected = tokio::time::timeout(REQUEST_TIMEOUT, connecting).await;
        let connected = connected.unwrap_or_else(|_| Err(silence()));
        connected.map_err(|error| error.context(format_args!("cannot reach Pub/Sub at {endpoint}")))
    }

    async fn open(project: String, uri: &Uri) -> Result<Self> {
        // A token is never sent in plain text.
        let is_emulator = uri.scheme_str() == Some("http") || is_loopback(uri);
        let credentials = match is_emulator {
            true => anonymous::Builder::new().build(),
            false => {
                credentials::Builder::default().build().map_err(|cause| no_credentials(&cause))?
            }
        };
        let endpoint = uri.to_string().trim_end_matches('/').to_owned();
        macro_rules! admin {
            ($client:ty) => {
                <$client>::builder()
                    .with_endpoint(&endpoint)
                    .with_credentials(credentials.clone())
                    .with_retry_policy(NeverRetry)
                    .with_attempt_timeout(ADMIN_TIMEOUT)
                    .build()
                    .await
                    .map_err(unusable)?
            };
        }
        Ok(Self {
            project,
            is_emulator,
            topics: admin!(TopicAdmin),
            subscriptions: admin!(SubscriptionAdmin),
            puller: Puller::new(uri.clone(), credentials.clone())?,
            publisher: Publisher::new(endpoint, credentials),
        })
    }

    /// It goes the way of the messages, since administration has a low rate limit.
    pub async fn ping(&self) -> Result<()> {
        self.puller
            .ping(&format!("projects/{}/subscriptions/ferrybus--_is--absent", self.project))
            .await
    }

    pub async fn has_subscription(&self, topic: &str) -> Result<bool> {
        let page =
            self.topics.list_topic_subscriptions().set_topic(topic).set_page_size(1).send().await;
        Ok(!page.map_err(failed)?.subscriptions.is_empty())
    }
}

pub(crate) fn silence() -> Error {
    Error::new(ErrorKind::Timeout, format!("Pub/Sub: no answer within {REQUEST_TIMEOUT:?}"))
}

pub(crate) fn unusable(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Config, format!("Pub/Sub: {}", Error::describe(&cause)))
        .with_source(cause)
}

/// The cause is not kept as the source, since its `Debug` can show a token service's raw response.
pub(crate) fn no_credentials(cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(ErrorKind::Denied, format!("no Google credentials: {}", Error::describe(cause)))
}

/// The messages of one publish share their error.
pub(crate) fn failed(cause: impl Into<Arc<google_cloud_pubsub::Error>>) -> Error {
    let cause = cause.into();
    if let Some(status) = cause.status() {
        // This copy has none of the response's headers.
        let source = google_cloud_pubsub::Error::service(status.clone());
        return refused(status.code, &status.message).with_source(source);
    }
    let kind = if cause.is_binding() { ErrorKind::Config } else { ErrorKind::Unavailable };
    let error = Error::new(kind, format!("Pub/Sub: {}", Error::describe(&cause)));
    // A raw response may repeat a token.
    let has_response = cause.is_authentication()
        || cause.http_payload().is_some()
        || cause.http_headers().is_some_and(|headers| !headers.is_empty());
    match Arc::try_unwrap(cause) {
        _ if has_response => error,
        Ok(cause) => error.with_source(cause),
        Err(shared) => error.with_source(shared),
    }
}

pub(crate) fn refused(code: Code, text: &str) -> Error {
    let kind = match code {
        Code::NotFound => ErrorKind::NotFound,
        Code::AlreadyExists => ErrorKind::Conflict,
        Code::PermissionDenied | Code::Unauthenticated => ErrorKind::Denied,
        Code::InvalidArgument if text.contains("too large") || text.contains("exceeds") => {
            ErrorKind::TooLarge
        }
        Code::InvalidArgument | Code::FailedPrecondition | Code::Unimplemented => ErrorKind::Other,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("Pub/Sub: {}: {text}", code.name()))
}
