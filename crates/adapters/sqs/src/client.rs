//! The SDK's clients, and its errors in our terms.

use std::time::Duration;

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_sqs::config::http::HttpResponse;
use aws_sdk_sqs::config::{Credentials, ProvideCredentials, SharedHttpClient};
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_http_client::{Builder, Connector};
use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_support::{is_loopback, with_causes};
use http::Uri;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// It is longer than any poll.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(8);
/// So connections that a silent network has killed are gone before a failed request is repeated.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Clients {
    pub sqs: aws_sdk_sqs::Client,
    pub sns: aws_sdk_sns::Client,
    pub region: String,
    /// Whose resources these are. Plain SQS needs none for the caller's own.
    pub account: Option<String>,
}

impl Clients {
    /// Takes the URL's last options.
    pub async fn connect(url: &mut BrokerUrl, needs_account: bool) -> Result<Self> {
        let region = url.address().trim_end_matches('/').to_owned();
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if region.is_empty() || !region.chars().all(is_plain) {
            return Err(errors::bad_url("name a region, as in `sqs://eu-west-1`"));
        }
        let (endpoint, account) = (url.take::<Uri>("endpoint")?, url.take::<String>("account")?);
        if endpoint.as_ref().is_some_and(|uri| !ferrybus_support::is_endpoint(uri)) {
            return Err(errors::bad_url(
                "option `endpoint` must be `http://HOST:PORT` or `https://HOST`",
            ));
        } else if account.as_ref().is_some_and(|id| id.len() != 12 || id.parse::<u64>().is_err()) {
            return Err(errors::bad_url("option `account` must have 12 digits"));
        }
        url.finish()?;
        let place = endpoint.as_ref().map_or_else(|| region.clone(), Uri::to_string);
        let connecting = async {
            let config = configure(&region, endpoint).await?;
            let (sqs, sns) = (aws_sdk_sqs::Client::new(&config), aws_sdk_sns::Client::new(&config));
            let mut clients = Self { sqs, sns, region, account };
            if needs_account && clients.account.is_none() {
                let caller = aws_sdk_sts::Client::new(&config).get_caller_identity();
                clients.account = caller.send().await.map_err(failed)?.account;
            }
            clients.ping().await.map(|()| clients)
        };
        let silence =
            Error::new(ErrorKind::Unavailable, format!("no answer within {CONNECT_TIMEOUT:?}"));
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
        connected
            .unwrap_or(Err(silence))
            .map_err(|error| error.context(format_args!("cannot reach SQS at {place}")))
    }

    pub async fn ping(&self) -> Result<()> {
        match self.sqs.get_queue_url().queue_name("ferrybus--_is--absent").send().await {
            // Only a caller whose credentials are good is told that it has no permission.
            Err(cause) if cause.code().is_some_and(|code| code.starts_with("AccessDenied")) => {
                Ok(())
            }
            answer => ferrybus_support::found(answer.map_err(failed)).map(drop),
        }
    }
}

async fn configure(region: &str, endpoint: Option<Uri>) -> Result<SdkConfig> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .region(Region::new(region.to_owned()))
        // The runtime repeats too, but only this repeat keeps a FIFO message's deduplication id.
        .retry_config(
            RetryConfig::standard()
                .with_max_attempts(2)
                .with_initial_backoff(Duration::from_millis(200)),
        )
        .timeout_config(
            TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build(),
        );
    let from_environment = ["AWS_ENDPOINT_URL_SQS", "AWS_ENDPOINT_URL"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok()?.parse().ok());
    let is_local = endpoint.as_ref().or(from_environment.as_ref()).is_some_and(is_loopback);
    if is_local {
        // A local stand-in takes any key, and must not cause a call to the metadata address.
        let dummy = Credentials::new("test", "test", None, None, "ferrybus");
        let given = EnvironmentVariableCredentialsProvider::new();
        let chain = CredentialsProviderChain::first_try("environment", given);
        loader = loader.credentials_provider(chain.or_else("stand-in", dummy));
    }
    if let Some(endpoint) = endpoint {
        loader = loader.endpoint_url(endpoint.to_string().trim_end_matches('/'));
    }
    let config = loader.load().await;
    if let Some(provider) = config.credentials_provider() {
        let none = |cause| {
            Error::new(ErrorKind::Denied, format!("no AWS credentials: {}", with_causes(&cause)))
        };
        provider.provide_credentials().await.map_err(none)?;
    }
    Ok(config.into_builder().http_client(http_client(is_local)).build())
}

/// The SDK's own client, but for its idle timeout.
fn http_client(is_local: bool) -> SharedHttpClient {
    Builder::new().build_with_connector_fn(move |settings, components| {
        let mut builder =
            Connector::builder().pool_idle_timeout(IDLE_TIMEOUT).enable_tcp_nodelay(true);
        builder.set_connector_settings(settings.cloned());
        builder.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        builder.set_proxy_config((!is_local).then(ProxyConfig::from_env));
        builder.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).build()
    })
}

pub(crate) fn failed<E>(cause: SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let is_our_fault = cause.raw_response().is_some_and(|reply| reply.status().is_client_error());
    match (cause.code(), &cause) {
        (Some(code), _) => refused(code, cause.message(), is_our_fault),
        (None, SdkError::ConstructionFailure(_)) => {
            Error::new(ErrorKind::Config, with_causes(&cause))
        }
        (None, _) => Error::new(ErrorKind::Unavailable, format!("AWS: {}", with_causes(&cause))),
    }
}

/// For a whole request, or one entry of a batch.
pub(crate) fn refused(code: &str, text: Option<&str>, is_our_fault: bool) -> Error {
    let (code, text) =
        (code.trim_start_matches("AWS.SimpleQueueService."), text.unwrap_or_default());
    let has = |words: &[&str]| words.iter().any(|word| code.contains(word));
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let kind =
        if has(&["Throttl", "OverLimit", "QueueDeletedRecently", "Expired", "ConcurrentAccess"]) {
            ErrorKind::Unavailable
        } else if has(&[
            "AccessDenied",
            "Authorization",
            "ClientTokenId",
            "Signature",
            "UnrecognizedClient",
        ]) {
            ErrorKind::Denied
        } else if matches!(code, "NonExistentQueue" | "QueueDoesNotExist" | "NotFound") {
            ErrorKind::NotFound
        } else if has(&["ReceiptHandle", "MessageNotInflight"]) || says(&["ReceiptHandle"]) {
            ErrorKind::Conflict
        } else if has(&["TooLong"]) || says(&["must be shorter", "too long"]) {
            ErrorKind::TooLarge
        } else if has(&["InvalidMessageContents"]) {
            ErrorKind::InvalidMessage
        } else if is_our_fault {
            ErrorKind::Other
        } else {
            ErrorKind::Unavailable
        };
    // That one repeats the request as it was signed, with the session token.
    let text = if has(&["Signature"]) { "the secret key or the clock is wrong" } else { text };
    Error::new(kind, format!("AWS: {code}: {text}"))
}
