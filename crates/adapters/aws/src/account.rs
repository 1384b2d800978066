//! The account that the credentials belong to.

use std::sync::Arc;

use aws_config::SdkConfig;
use ferrybus_core::Result;
use tokio::sync::OnceCell;

use crate::errors::failed;

/// Asks STS once, and only when it is needed: a private network may have no way there.
#[derive(Clone)]
pub struct Account {
    client: aws_sdk_sts::Client,
    id: Arc<OnceCell<Option<String>>>,
}

impl Account {
    /// It does no I/O.
    pub fn new(config: &SdkConfig) -> Self {
        Self { client: aws_sdk_sts::Client::new(config), id: Arc::default() }
    }

    /// The same as the URL's option `account`.
    pub async fn as_broker_detail(&self) -> Result<Option<String>> {
        Ok(self.id().await?.map(|id| format!("account={id}")))
    }

    /// Its twelve digits. It is cancel-safe.
    pub async fn id(&self) -> Result<Option<String>> {
        let ask =
            async || Ok(self.client.get_caller_identity().send().await.map_err(failed)?.account);
        self.id.get_or_try_init(ask).await.cloned()
    }
}
