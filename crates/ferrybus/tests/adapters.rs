//! What each adapter tells its caller: the source of an error, and the name of its broker.

#[path = "common/brokers.rs"]
mod brokers;

use std::error::Error as StdError;
use std::io;

use axum::http::StatusCode;
use ferrybus::adapter::{Adapter, BrokerUrl};
use ferrybus::{Amqp1, Error, ErrorKind, Kafka, Kinesis, PubSub, RabbitMq, Sqs};
use tokio::net::TcpListener;

use crate::brokers::url_of;

const SECRET: &str = "hunter2";

/// The error's sources, after a check that it has one and that none shows the secret.
fn sources(error: &Error) -> Vec<&(dyn StdError + 'static)> {
    let sources = Vec::from_iter(std::iter::successors(error.source(), |&cause| cause.source()));
    let shown = format!("{error} {error:?}");
    let shown = sources.iter().fold(shown, |all, cause| format!("{all}\n{cause} {cause:?}"));
    assert!(!sources.is_empty(), "it has no source: {shown}");
    assert!(!shown.contains(SECRET), "{shown}");
    sources
}

/// A loopback server that refuses every request, and repeats the secret in its headers and body.
async fn refusing(status: StatusCode, headers: [(&'static str, &str); 2], body: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("an address");
    let answer = (status, headers.map(|(name, value)| (name, value.to_owned())), body.to_owned());
    let router = axum::Router::new().fallback(async move || answer);
    tokio::spawn(async { axum::serve(listener, router).await });
    format!("http://{address}")
}

#[tokio::test]
async fn a_closed_port_is_among_the_sources() {
    for url in [
        "amqp://ada:hunter2@127.0.0.1:1",
        "amqp1://ada:hunter2@127.0.0.1:1",
        "nats://ada:hunter2@127.0.0.1:1",
        "servicebus://Endpoint=sb://127.0.0.1:1;SharedAccessKeyName=a;SharedAccessKey=hunter2;UseDevelopmentEmulator=true",
        "sqs://us-east-1?endpoint=http://127.0.0.1:1",
        "kinesis://us-east-1?endpoint=http://127.0.0.1:1",
        "pubsub://ferrybus-test?endpoint=http://127.0.0.1:1",
    ] {
        let error = ferrybus::connect(url).await.unwrap_err();
        let mut causes =
            sources(&error).into_iter().filter_map(|it| it.downcast_ref::<io::Error>());
        assert!(causes.any(|it| it.kind() == io::ErrorKind::ConnectionRefused), "{url}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs kafka, rabbitmq, amqp1, nats"]
async fn a_refused_login_has_the_clients_error_and_no_password() {
    for (server, url, words) in [
        ("kafka", "kafka://ada:hunter2@127.0.0.1:19098?sasl=plain", "Authentication"),
        ("rabbitmq", "amqp://guest:hunter2@127.0.0.1:15673", "ACCESSREFUSED"),
        ("amqp1", "amqp1://artemis:hunter2@127.0.0.1:15772", "SaslError"),
        ("nats", "nats://nats:hunter2@127.0.0.1:14222", "AuthorizationViolation"),
    ] {
        url_of(server);
        let error = ferrybus::connect(url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
        let source = sources(&error)[0];
        assert!(!source.is::<Error>() && format!("{source:?}").contains(words), "{source:?}");
    }
}

#[tokio::test]
async fn the_source_of_a_refused_kafka_property_leaves_out_its_value() {
    for property in ["sasl.pasword", "security.protocol"] {
        let builder = Kafka::builder("kafka://127.0.0.1:1").set(property, SECRET);
        let error = builder.connect().await.unwrap_err();
        assert!(sources(&error)[0].to_string().contains(property), "{error}");
    }
}

#[tokio::test]
async fn the_source_of_an_aws_refusal_leaves_out_the_raw_response() {
    for (code, message) in [("InvalidSignatureException", SECRET), ("UnrecognizedClient", "no")] {
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-token", SECRET)];
        let body = format!(r#"{{"__type":"{code}","message":"{message}","token":"{SECRET}"}}"#);
        let endpoint = refusing(StatusCode::BAD_REQUEST, headers, &body).await;
        for url in ["sqs://us-east-1?fanout=false&", "kinesis://us-east-1?"] {
            let error = ferrybus::connect(&format!("{url}endpoint={endpoint}")).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
            assert!(format!("{:?}", sources(&error)[0]).contains(code), "{error}");
        }
    }
}

#[tokio::test]
#[ignore = "needs kafka, rabbitmq, amqp1, sqs, kinesis, pubsub"]
async fn each_adapter_has_the_name_that_its_url_gives() -> ferrybus::Result<()> {
    for server in ["kafka", "rabbitmq", "amqp1", "sqs", "kinesis", "pubsub"] {
        let url = url_of(server);
        let separator = if url.contains('?') { '&' } else { '?' };
        for option in ["namespace=shop", "broker_name=live"] {
            let url = format!("{url}{separator}{option}");
            let adapter: Box<dyn Adapter> = match server {
                "kafka" => Box::new(Kafka::builder(&url).set("client.id", "a").connect().await?),
                "rabbitmq" => Box::new(RabbitMq::builder(&url).connect().await?),
                "amqp1" => Box::new(Amqp1::connect(&url).await?),
                "sqs" => Box::new(Sqs::connect(&url).await?),
                "kinesis" => Box::new(Kinesis::connect(&url).await?),
                _ => Box::new(PubSub::connect(&url).await?),
            };
            assert_eq!(adapter.broker_name(), Some(BrokerUrl::parse(&url)?.broker_name()));
            assert_eq!(
                adapter.broker_detail().await?.is_some(),
                matches!(server, "sqs" | "kinesis")
            );
            adapter.close().await;
        }
    }
    Ok(())
}
