//! `ferrybus peek`

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use ferrybus::adapter::{BrokerUrl, Provision};
use ferrybus::{Bus, ErrorKind, Peeked};
use serde_json::{Value, json};

use crate::details::time;
use crate::stderr::say;
use crate::terminal::{confirm, counted, json_line, printable};

#[derive(Args)]
pub struct Options {
    /// The topic's name
    topic: String,
    /// The group's name
    #[arg(long)]
    group: String,
    /// The most messages to show, up to 1,000
    #[arg(long, value_name = "N", default_value_t = 10)]
    max: usize,
    /// Print JSON Lines, with each message's key, headers and time
    #[arg(long)]
    json: bool,
    /// Do not ask before receiving from a queue that someone else has set up
    #[arg(long, short)]
    yes: bool,
}

/// Bytes that are not UTF-8 are in base64, under a name of their own, as in an export.
fn put(object: &mut Value, name: &str, bytes: Option<&[u8]>) {
    let text = bytes.map(str::from_utf8);
    object[name] = text.and_then(Result::ok).into();
    if let (Some(Err(_)), Some(bytes)) = (text, bytes) {
        object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into();
    }
}

fn fields(peeked: &Peeked) -> Value {
    let message = peeked.message();
    let headers = message.headers().iter().map(|(name, value)| {
        let mut header = json!({"name": name});
        put(&mut header, "value", value);
        header
    });
    let mut fields = json!({
        "message_id": message.id(), "type": message.event_type(),
        "published_at": peeked.published_at().map(time), "headers": Value::from_iter(headers),
    });
    put(&mut fields, "key", message.key().map(|key| &key[..]));
    put(&mut fields, "payload", message.payload().map(|payload| &payload[..]));
    fields
}

async fn receive(bus: &Bus, url: &str, options: &Options) -> Result<Vec<Peeked>> {
    let (Options { topic, group, max, yes, .. }, url) = (options, BrokerUrl::parse(url)?);
    let topic = bus.find_topic(topic, Some(group)).await?;
    say!(
        "note: this broker cannot show a message without delivering it, so this receives messages and \
         gives them back; it misses those that running instances hold, and may show only the first of each key"
    );
    if !yes && (url.provision() != Provision::Create || url.names().has_aliases()) {
        confirm(
            "receive from this queue, whose own policy may limit how often a message is delivered",
        )?;
    }
    Ok(bus.peek_by_receiving(&topic, group, *max).await?)
}

pub async fn run(bus: &Bus, url: &str, options: Options) -> Result<()> {
    let found = match bus.peek(&options.topic, &options.group, options.max).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => receive(bus, url, &options).await?,
        found => found?,
    };
    let mut output = io::stdout().lock();
    for peeked in &found {
        match peeked.message().body() {
            _ if options.json => writeln!(output, "{}", json_line(&fields(peeked)))?,
            body if output.is_terminal() => writeln!(output, "{}", printable(body))?,
            body => output.write_all(&[body, b"\n"].concat())?,
        }
    }
    say!("showed {}, and took none", counted(found.len(), "message"));
    Ok(())
}
