//! Google's client publishes. It has only streaming pull, which the emulator serves very slowly, so
//! the consumer makes unary calls.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use google_cloud_auth::credentials::{self, CacheableResource, Credentials, anonymous};
use google_cloud_pubsub::client::Publisher;
use google_cloud_pubsub::model::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic_prost::ProstCodec;

use super::{Stamp, batch_size, handle};
use crate::job::{Client, Job, Scenario, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;

const IN_FLIGHT: u64 = 4096;
const PULLS: usize = 4;

#[derive(prost::Message)]
struct Pull {
    #[prost(string, tag = "1")]
    subscription: String,
    #[prost(int32, tag = "3")]
    max_messages: i32,
}

#[derive(prost::Message)]
struct Pulled {
    #[prost(message, repeated, tag = "1")]
    messages: Vec<Received>,
}

#[derive(prost::Message)]
struct Received {
    #[prost(string, tag = "1")]
    ack_id: String,
    #[prost(message, required, tag = "2")]
    message: Stored,
}

#[derive(prost::Message)]
struct Stored {
    #[prost(bytes = "bytes", tag = "1")]
    data: prost::bytes::Bytes,
    #[prost(btree_map = "string, string", tag = "2")]
    attributes: std::collections::BTreeMap<String, String>,
}

#[derive(prost::Message)]
struct Acknowledge {
    #[prost(string, tag = "1")]
    subscription: String,
    #[prost(string, repeated, tag = "2")]
    ack_ids: Vec<String>,
}

struct Google {
    job: Job,
    publisher: Publisher,
    channel: Channel,
    credentials: Credentials,
    subscription: String,
}

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let mut url = BrokerUrl::parse(&job.url)?;
    let endpoint =
        url.take("endpoint")?.unwrap_or_else(|| "https://pubsub.googleapis.com".to_owned());
    let credentials = match endpoint.starts_with("http://") {
        true => anonymous::Builder::new().build(),
        false => credentials::Builder::default().build()?,
    };
    let mut publisher =
        Publisher::builder(format!("projects/{}/topics/{}", url.address(), job.name(TOPIC.name())));
    if !job.is_naive() {
        let delay = if job.scenario == Scenario::Latency { 0 } else { 2 };
        publisher = publisher
            .set_message_count_threshold(1000)
            .set_delay_threshold(Duration::from_millis(delay));
    }
    let mut channel = Endpoint::from_shared(endpoint.clone())?.http2_adaptive_window(true);
    if endpoint.starts_with("https://") {
        channel = channel.tls_config(ClientTlsConfig::new().with_native_roots())?;
    }
    Ok(Box::new(Google {
        publisher: publisher
            .with_endpoint(&endpoint)
            .with_credentials(credentials.clone())
            .build()
            .await?,
        channel: channel.connect().await?,
        credentials,
        subscription: format!("projects/{}/subscriptions/{}", url.address(), job.queue()),
        job,
    }))
}

impl Google {
    async fn call<A>(&self, method: &str, body: impl prost::Message + 'static) -> Result<A>
    where
        A: prost::Message + Default + 'static,
    {
        let CacheableResource::New { data, .. } =
            self.credentials.headers(Default::default()).await?
        else {
            bail!("no credentials");
        };
        let request =
            tonic::Request::from_parts(MetadataMap::from_headers(data), Default::default(), body);
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await?;
        let path = format!("/google.pubsub.v1.Subscriber/{method}").parse()?;
        Ok(grpc.unary(request, path, ProstCodec::default()).await?.into_inner())
    }
}

#[async_trait(?Send)]
impl Client for Google {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let mut reading = self.job.reading();
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let message =
                |data| Message::new().set_data(data).set_attributes(Stamp::new().headers());
            let sending =
                serde_json::to_vec(&reading).map(|data| self.publisher.publish(message(data)));
            async { Ok(sending?.await.map(drop)?) }
        });
        publishes
            .buffer_unordered(batch_size(&self.job, IN_FLIGHT, 32 << 20) as usize)
            .try_collect()
            .await
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let max_messages = batch_size(&self.job, 1000, 8 << 20) as i32;
        let drain = async |_| {
            while !tally.is_complete() {
                let pull = Pull { subscription: self.subscription.clone(), max_messages };
                let Pulled { messages } = tokio::select! {
                    pulled = self.call("Pull", pull) => pulled?,
                    () = tally.complete() => break,
                };
                let mut ack_ids = Vec::new();
                for Received { ack_id, message: Stored { data, attributes } } in messages {
                    handle(&tally, attributes.get("ce-type").map(String::as_bytes), &data)?;
                    ack_ids.push(ack_id);
                }
                if !ack_ids.is_empty() {
                    let subscription = self.subscription.clone();
                    self.call::<()>("Acknowledge", Acknowledge { subscription, ack_ids }).await?;
                }
            }
            anyhow::Ok(())
        };
        try_join_all((0..if self.job.is_naive() { 1 } else { PULLS }).map(drain)).await.map(drop)
    }
}
