//! The SDK's clients.

use ferrybus_aws::{Endpoint, Queues, SdkConfig, answered};
use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, errors};

#[derive(Clone)]
pub(crate) struct Clients {
    pub queues: Queues,
    pub sns: aws_sdk_sns::Client,
    pub caller: ferrybus_aws::Account,
    pub region: String,
}

impl Clients {
    /// Takes the URL's last options. Plain SQS needs no account for the caller's own queues.
    pub async fn connect(url: &mut BrokerUrl, needs_account: bool) -> Result<Self> {
        let (endpoint, mut account) = (Endpoint::take(url, "SQS")?, url.take::<String>("account")?);
        if account.as_ref().is_some_and(|id| id.len() != 12 || id.parse::<u64>().is_err()) {
            return Err(errors::bad_url("option `account` must have 12 digits"));
        }
        url.finish()?;
        let open = async |config: SdkConfig| {
            let caller = ferrybus_aws::Account::new(&config);
            if needs_account && account.is_none() {
                account = caller.id().await?;
            }
            let clients = Self {
                queues: Queues::new(&config, url.names(), account),
                caller,
                sns: aws_sdk_sns::Client::new(&config),
                region: config.region().map(ToString::to_string).unwrap_or_default(),
            };
            clients.ping().await.map(|()| clients)
        };
        endpoint.connect(open).await
    }

    pub async fn ping(&self) -> Result<()> {
        answered(
            self.queues.client.get_queue_url().queue_name("ferrybus--_is--absent").send().await,
        )
    }
}
