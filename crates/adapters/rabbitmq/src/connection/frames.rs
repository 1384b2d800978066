//! Rewrites AMQP frames on their way to and from lapin. It does no I/O.
//!
//! lapin drops the whole connection on a short string that is not UTF-8, which the broker relays from
//! any client. So deliveries are assembled here, and it never sees a message's properties. It also logs
//! an error for each refused method, although that is how AMQP says that a queue does not exist.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use ferrybus_core::{Error, ErrorKind, Result};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::errors::{lost, refused};
use crate::properties::{Properties, take_short, unsigned};
use crate::wire::Route;

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const FRAME_END: u8 = 0xce;
/// A header frame may be over the agreed size, but a length past this is noise.
const LONGEST_FRAME: usize = 64 << 20;
/// A header frame's class, weight and body size.
const BEFORE_PROPERTIES: usize = 12;
/// What [`wrap`] puts around properties: flags, a table's length, a name, a type and a length.
const WRAPPING: usize = 2 + 4 + 2 + 1 + 4;

const CONNECTION_CLOSE: [u8; 4] = [0, 10, 0, 50];
const BLOCKED: [u8; 4] = [0, 10, 0, 60];
const UNBLOCKED: [u8; 4] = [0, 10, 0, 61];
const CHANNEL_CLOSE: [u8; 4] = [0, 20, 0, 40];
const CHANNEL_CLOSE_OK: [u8; 4] = [0, 20, 0, 41];
const CANCEL: [u8; 4] = [0, 60, 0, 30];
const DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The methods that may be refused quietly, each with an empty answer: declaring and binding an
/// exchange, and declaring, binding and deleting a queue.
const ANSWERS: [([u8; 4], &[u8]); 5] = [
    ([0, 40, 0, 10], &[0, 40, 0, 11]),
    ([0, 40, 0, 30], &[0, 40, 0, 31]),
    ([0, 50, 0, 10], &[0, 50, 0, 11, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    ([0, 50, 0, 20], &[0, 50, 0, 21]),
    ([0, 50, 0, 40], &[0, 50, 0, 41, 0, 0, 0, 0]),
];

/// What lapin is given in place of encoded properties.
pub(crate) fn wrap(properties: Vec<u8>) -> BasicProperties {
    let mut table = FieldTable::default();
    table.insert("p".into(), AMQPValue::ByteArray(properties.into()));
    BasicProperties::default().with_headers(table)
}

/// A message as it was delivered: its exchange and routing key, its properties, and its body.
#[derive(Clone)]
pub(crate) struct Content {
    pub bytes: Bytes,
    pub layout: Layout,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Layout {
    properties_at: usize,
    pub body_at: usize,
}

impl Content {
    pub fn route(&self) -> Option<Route<'_>> {
        let mut rest = &self.bytes[..self.layout.properties_at];
        Some(Route { exchange: take_short(&mut rest)?, key: take_short(&mut rest)? })
    }

    pub fn properties(&self) -> Result<Properties<'_>> {
        Properties::parse(&self.bytes[self.layout.properties_at..self.layout.body_at])
    }

    pub fn body(&self) -> Bytes {
        self.bytes.slice(self.layout.body_at..)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub tag: u64,
    pub is_redelivered: bool,
}

/// Takes a channel's deliveries, on the connection's own thread. An error is the last that it gets.
pub(crate) type Sink = Arc<dyn Fn(Result<(Envelope, Content)>) + Send + Sync>;

/// What a connection's users share with its frames.
#[derive(Default)]
pub(super) struct Taps {
    pub sinks: Mutex<HashMap<u16, Sink>>,
    /// The channels that expect a refusal, each with the one that came.
    pub asking: Mutex<HashMap<u16, Option<Error>>>,
    /// Why the broker has stopped reading, while it has.
    pub blocked: watch::Sender<Option<String>>,
}

struct Arriving {
    envelope: Envelope,
    bytes: Vec<u8>,
    layout: Layout,
    /// It is known from the header on.
    size: Option<usize>,
}

pub(super) struct Frames {
    taps: Arc<Taps>,
    /// `None` inside is a delivery that cannot be read, whose frames are dropped.
    arriving: HashMap<u16, Option<Arriving>>,
    /// The broker has closed these channels, and lapin has not been told.
    refused: HashSet<u16>,
    /// Whether lapin has begun to close the connection.
    is_closing: bool,
    /// Whether a frame has been kept from lapin since this was last cleared.
    pub has_withheld: bool,
}

struct Frame<'a> {
    kind: u8,
    channel: u16,
    payload: &'a [u8],
    whole: &'a [u8],
}

/// The next whole frame. What is no frame at all is passed on, for lapin to judge.
fn next_frame<'a>(rest: &mut &'a [u8], output: &mut Vec<u8>) -> Option<Frame<'a>> {
    let kind = *rest.first()?;
    let length = rest.get(3..7).map(|length| unsigned(length) as usize);
    if !matches!(kind, METHOD | HEADER | BODY | HEARTBEAT) || length > Some(LONGEST_FRAME) {
        output.extend_from_slice(std::mem::take(rest));
        return None;
    }
    let whole = rest.split_off(..length? + 8)?;
    Some(Frame {
        kind,
        channel: unsigned(&whole[1..3]) as u16,
        payload: &whole[7..whole.len() - 1],
        whole,
    })
}

fn put_frame(output: &mut Vec<u8>, kind: u8, channel: u16, parts: &[&[u8]]) {
    let length = parts.iter().map(|part| part.len()).sum::<usize>() as u32;
    output.push(kind);
    output.extend(channel.to_be_bytes());
    output.extend(length.to_be_bytes());
    parts.iter().for_each(|part| output.extend_from_slice(part));
    output.push(FRAME_END);
}

pub(super) fn put_heartbeat(output: &mut Vec<u8>) {
    put_frame(output, HEARTBEAT, 0, &[]);
}

fn begin_delivery(mut arguments: &[u8]) -> Option<Arriving> {
    let _consumer = take_short(&mut arguments)?;
    let tag = unsigned(arguments.split_off(..8)?);
    let envelope = Envelope { tag, is_redelivered: *arguments.split_off_first()? != 0 };
    let layout = Layout { properties_at: arguments.len(), body_at: 0 };
    Some(Arriving { envelope, bytes: arguments.to_vec(), layout, size: None })
}

impl Arriving {
    /// Returns whether the message is whole, or `None` if the frame does not belong here.
    fn add(&mut self, frame: &Frame) -> Option<bool> {
        match (frame.kind, self.size) {
            (HEADER, None) => {
                let (start, properties) = frame.payload.split_at_checked(BEFORE_PROPERTIES)?;
                let body_size = usize::try_from(unsigned(&start[4..])).ok()?;
                self.layout.body_at = self.bytes.len() + properties.len();
                self.size = Some(self.layout.body_at.checked_add(body_size)?);
                self.bytes.reserve_exact(properties.len() + body_size.min(LONGEST_FRAME));
                self.bytes.extend_from_slice(properties);
            }
            (BODY, Some(_)) => self.bytes.extend_from_slice(frame.payload),
            _ => return None,
        }
        self.size?.checked_sub(self.bytes.len()).map(|missing| missing == 0)
    }
}

impl Frames {
    pub fn new(taps: Arc<Taps>) -> Self {
        Self {
            taps,
            arriving: HashMap::new(),
            refused: HashSet::new(),
            is_closing: false,
            has_withheld: false,
        }
    }

    /// Passes on the whole frames that the broker sent. Returns how many bytes those took.
    pub fn incoming(&mut self, input: &[u8], output: &mut Vec<u8>) -> usize {
        let mut rest = input;
        while let Some(frame) = next_frame(&mut rest, output) {
            match frame.kind {
                METHOD => self.incoming_method(&frame, output),
                HEADER | BODY if self.arriving.contains_key(&frame.channel) => {
                    self.assemble(&frame)
                }
                // It is of a returned message or a note, whose properties nobody reads.
                HEADER if let Some(start) = frame.payload.get(..BEFORE_PROPERTIES) => {
                    put_frame(output, HEADER, frame.channel, &[start, &[0, 0]]);
                }
                _ => output.extend_from_slice(frame.whole),
            }
        }
        input.len() - rest.len()
    }

    fn incoming_method(&mut self, frame: &Frame, output: &mut Vec<u8>) {
        let channel = frame.channel;
        let (method, mut arguments) = frame.payload.split_first_chunk().unwrap_or((&[0; 4], &[]));
        match *method {
            DELIVER => {
                self.has_withheld = true;
                let arriving = begin_delivery(arguments);
                if arriving.is_none() {
                    self.end(channel, malformed());
                }
                self.arriving.insert(channel, arriving);
                return;
            }
            BLOCKED => {
                let reason =
                    String::from_utf8_lossy(take_short(&mut arguments).unwrap_or_default());
                self.taps.blocked.send_replace(Some(reason.into_owned()));
            }
            UNBLOCKED => drop(self.taps.blocked.send_replace(None)),
            CANCEL => {
                self.end(channel, Error::new(ErrorKind::Unavailable, "RabbitMQ stopped delivering"))
            }
            CHANNEL_CLOSE_OK => {
                self.end(channel, Error::new(ErrorKind::Unavailable, "the channel was closed"));
                // This may come after the connection's own confirmation, and lapin would log an error.
                if self.is_closing {
                    return;
                }
            }
            CHANNEL_CLOSE => {
                let code = arguments.split_off(..2).map_or(0, unsigned) as u16;
                let text = String::from_utf8_lossy(take_short(&mut arguments).unwrap_or_default());
                let error = refused(code, &text);
                self.end(channel, error.clone());
                if let Some((_, answer)) = ANSWERS.iter().find(|known| known.0 == arguments)
                    && let Some(refusal) = self.taps.asking.lock().get_mut(&channel)
                {
                    *refusal = Some(error);
                    self.refused.insert(channel);
                    return put_frame(output, METHOD, channel, &[answer]);
                }
            }
            _ => {}
        }
        self.arriving.remove(&channel);
        output.extend_from_slice(frame.whole);
    }

    fn assemble(&mut self, frame: &Frame) {
        self.has_withheld = true;
        let Some(Some(arriving)) = self.arriving.get_mut(&frame.channel) else { return };
        match arriving.add(frame) {
            Some(false) => {}
            Some(true) => {
                let whole = self.arriving.remove(&frame.channel).flatten();
                let sink = self.taps.sinks.lock().get(&frame.channel).cloned();
                if let (Some(Arriving { envelope, bytes, layout, .. }), Some(sink)) = (whole, sink)
                {
                    sink(Ok((envelope, Content { bytes: bytes.into(), layout })));
                }
            }
            None => {
                self.arriving.insert(frame.channel, None);
                self.end(frame.channel, malformed());
            }
        }
    }

    fn end(&self, channel: u16, error: Error) {
        let sink = self.taps.sinks.lock().remove(&channel);
        sink.into_iter().for_each(|sink| sink(Err(error.clone())));
    }

    /// Passes on the whole frames that lapin wrote, or answers them. Returns how many bytes those took.
    pub fn outgoing(&mut self, input: &[u8], output: &mut Vec<u8>, answers: &mut Vec<u8>) -> usize {
        let mut rest = input;
        while let Some(Frame { kind, channel, payload, whole }) = next_frame(&mut rest, output) {
            self.is_closing |= kind == METHOD && payload.starts_with(&CONNECTION_CLOSE);
            // Each side has then closed the channel, and waits for the other to confirm it.
            if kind == METHOD
                && payload.starts_with(&CHANNEL_CLOSE)
                && self.refused.remove(&channel)
            {
                put_frame(output, METHOD, channel, &[&CHANNEL_CLOSE_OK]);
                put_frame(answers, METHOD, channel, &[&CHANNEL_CLOSE_OK]);
                continue;
            }
            match payload.get(BEFORE_PROPERTIES + WRAPPING..).filter(|_| kind == HEADER) {
                Some(properties) => {
                    put_frame(
                        output,
                        HEADER,
                        channel,
                        &[&payload[..BEFORE_PROPERTIES], properties],
                    );
                }
                None => output.extend_from_slice(whole),
            }
        }
        input.len() - rest.len()
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        let sinks = std::mem::take(&mut *self.taps.sinks.lock());
        sinks.into_values().for_each(|sink| sink(Err(lost())));
        self.taps.blocked.send_replace(None);
    }
}

fn malformed() -> Error {
    Error::new(ErrorKind::Format, "the frames of a delivery do not fit together")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delivery_is_assembled_however_its_bytes_are_split() {
        let mut input = Vec::new();
        put_frame(&mut input, METHOD, 1, &[&DELIVER, b"\x01c\0\0\0\0\0\0\0\x07\0\x01x\x01\xff"]);
        put_frame(&mut input, HEADER, 1, &[&[0, 60, 0, 0], &3_u64.to_be_bytes(), &[0, 0]]);
        put_frame(&mut input, BODY, 1, &[b"ab"]);
        put_heartbeat(&mut input);
        put_frame(&mut input, BODY, 1, &[b"c"]);
        for cut in 0..input.len() {
            let (taps, (sender, receiver)) = (Arc::<Taps>::default(), std::sync::mpsc::channel());
            taps.sinks.lock().insert(1, Arc::new(move |delivery| drop(sender.send(delivery))));
            let (mut frames, mut output) = (Frames::new(taps), Vec::new());
            let used = frames.incoming(&input[..cut], &mut output);
            frames.incoming(&input[used..], &mut output);
            let (envelope, content) = receiver.try_recv().unwrap().unwrap();
            assert_eq!((envelope.tag, content.route().unwrap().key), (7, &b"\xff"[..]));
            assert_eq!((&content.body()[..], output[0], output.len()), (&b"abc"[..], HEARTBEAT, 8));
        }
    }

    #[test]
    fn a_closing_connection_does_not_hear_that_its_channels_closed() {
        let (mut closed, mut close, mut output) = (Vec::new(), Vec::new(), Vec::new());
        put_frame(&mut closed, METHOD, 1, &[&CHANNEL_CLOSE_OK]);
        put_frame(&mut close, METHOD, 0, &[&CONNECTION_CLOSE]);
        let mut frames = Frames::new(Arc::default());
        frames.incoming(&closed, &mut output);
        frames.outgoing(&close, &mut output, &mut Vec::new());
        frames.incoming(&closed, &mut output);
        assert_eq!(output, [closed, close].concat());
    }
}
