//! `ferrybus publish`

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use ferrybus::{Bus, Message, Publish, Topic};
use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use crate::lines::{self, BYTE_ORDER_MARK, Lines};
use crate::options::TopicOptions;
use crate::stderr::say;
use crate::terminal::counted;

/// How much may be on its way to the broker.
const WINDOW_MESSAGES: usize = 4096;
const WINDOW_BYTES: usize = 32 << 20;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicOptions,
    /// The input; the default, or `-`, is standard input
    file: Option<PathBuf>,
    /// Give every message this key
    #[arg(long, value_name = "K", conflicts_with = "key_field")]
    key: Option<String>,
    /// Take each message's key from this top-level field of its JSON
    #[arg(long, value_name = "NAME")]
    key_field: Option<String>,
    /// The event type, by which typed consumers choose a handler
    #[arg(long = "type", value_name = "T")]
    event_type: Option<String>,
    /// Add a header; may be repeated
    #[arg(long = "header", value_name = "K=V", value_parser = header)]
    headers: Vec<(String, String)>,
    /// Send the whole input, unchanged, as one message
    #[arg(long)]
    raw: bool,
}

pub fn header(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as NAME=VALUE")
}

fn key_in(payload: &[u8], field: &str) -> Result<String> {
    let json = payload.strip_prefix(BYTE_ORDER_MARK).unwrap_or(payload);
    let object: HashMap<String, &RawValue> = serde_json::from_slice(json).map_err(|cause| {
        anyhow!(
            "not a JSON object, which --key-field needs: {}",
            cause.to_string().replace(" line 1 column", " column")
        )
    })?;
    let value = object
        .get(field)
        .with_context(|| format!("there is no field `{field}` at the top level"))?
        .get();
    match value.as_bytes() {
        [b'"', ..] => Ok(serde_json::from_str(value)?),
        [b'-' | b'0'..=b'9', ..] => Ok(value.to_owned()),
        _ => bail!("field `{field}` must be a string or a number"),
    }
}

impl Options {
    fn message(&self, payload: Vec<u8>) -> Result<Message> {
        let key = self
            .key_field
            .as_ref()
            .map(|field| key_in(&payload, field))
            .transpose()?
            .or(self.key.clone());
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), Some(value.as_bytes())))
            .collect();
        let message = Message::from_parts(key.map(Into::into), headers, Some(payload.into()));
        Ok(match &self.event_type {
            Some(event_type) => message.with_type(event_type),
            None => message,
        })
    }
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    let (topic, is_new) = options.topic.find(bus, None).await?;
    let has_key = options.key.is_some() || options.key_field.is_some();
    ensure!(
        has_key || !topic.is_ordered(),
        "topic `{topic}` is ordered, so a message needs a key: add --key or --key-field"
    );
    let input: Box<dyn Read + Send> =
        match options.file.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) => Box::new(
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?,
            ),
            None => Box::new(std::io::stdin()),
        };
    let limit = bus.capabilities().max_message_bytes;
    let (reading, messages) = mpsc::channel(16);
    std::thread::spawn(move || {
        if options.raw {
            return drop(reading.blocking_send((
                1,
                lines::whole(input, limit).and_then(|all| options.message(all)),
            )));
        }
        let mut lines = Lines::new(input, limit);
        while let Some(line) = lines.next_line().transpose() {
            let message = line.and_then(|line| options.message(line));
            let is_last = message.is_err();
            if reading.blocking_send((lines.number, message)).is_err() || is_last {
                return;
            }
        }
    });
    let Tally { sent, last_line, first_failure } = send(bus, &topic, messages).await;
    if is_new && sent > 0 {
        say!("created topic `{topic}`, which has no group yet");
    }
    let summary = format!("sent {} to `{topic}`", counted(sent, "message"));
    if let Some((line, error)) = first_failure {
        let kind = error.downcast_ref().map(ferrybus::Error::kind);
        let reached_nobody = sent == 0 && kind == Some(ferrybus::ErrorKind::NoGroup);
        let error = ferrybus::Error::describe(&*error);
        if last_line > line && !reached_nobody {
            bail!(
                "line {line}: {error} ({summary}; lines up to {last_line} were on their way, and may have arrived)"
            );
        }
        bail!("line {line}: {error} ({summary})");
    }
    say!("{summary}");
    Ok(())
}

#[derive(Default)]
struct Tally {
    sent: usize,
    last_line: usize,
    first_failure: Option<(usize, anyhow::Error)>,
}

impl Tally {
    fn add(&mut self, line: usize, result: Result<(), impl Into<anyhow::Error>>) {
        self.last_line = self.last_line.max(line);
        match result {
            Ok(()) => self.sent += 1,
            Err(_) if self.first_failure.as_ref().is_some_and(|(first, _)| *first < line) => {}
            Err(error) => self.first_failure = Some((line, error.into())),
        }
    }
}

/// Publishes until the first failure, and then waits for what is already on its way.
async fn send(
    bus: &Bus,
    topic: &Topic,
    mut messages: mpsc::Receiver<(usize, Result<Message>)>,
) -> Tally {
    let mut window: VecDeque<(usize, usize, Publish)> = VecDeque::new();
    let (mut tally, mut bytes) = (Tally::default(), 0);
    loop {
        let has_room =
            tally.first_failure.is_none() && window.len() < WINDOW_MESSAGES && bytes < WINDOW_BYTES;
        let oldest = async {
            let (line, size, publish) = window.front_mut()?;
            Some((*line, *size, publish.await))
        };
        tokio::select! {
            biased;
            Some((line, size, result)) = oldest => {
                window.pop_front();
                bytes -= size;
                tally.add(line, result);
            }
            Some((line, message)) = messages.recv(), if has_room => match message {
                Ok(message) => {
                    let (size, mut publish) = (message.size(), bus.publish_message(topic, message));
                    // A refusal is known at once, and no later line may go after it.
                    if let Some(result) = (&mut publish).now_or_never() {
                        tally.add(line, result);
                    } else {
                        bytes += size;
                        window.push_back((line, size, publish));
                    }
                }
                Err(error) => tally.add(line, Err(error)),
            },
            else => return tally,
        }
    }
}
