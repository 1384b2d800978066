//! A message's properties as AMQP encodes them. Names and values are bytes, as they are to the broker.

use std::borrow::Cow;

use ferrybus_core::{Error, ErrorKind, Result};

/// Anything nested more deeply is kept, but not shown.
const DEEPEST_SHOWN: usize = 16;
const TABLE_PLACE: usize = 2;

/// Each is numbered by its place on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Property {
    ContentType = 0,
    ContentEncoding = 1,
    DeliveryMode = 3,
    Priority = 4,
    CorrelationId = 5,
    ReplyTo = 6,
    Expiration = 7,
    MessageId = 8,
    Timestamp = 9,
    Type = 10,
    UserId = 11,
    AppId = 12,
    ClusterId = 13,
}

/// The size of the number at this place. Any other property is a short string.
fn width(place: usize) -> Option<usize> {
    match place {
        3 | 4 => Some(1),
        9 => Some(8),
        _ => None,
    }
}

/// An entry of a table. The value has no length in front of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Field<'a> {
    pub name: Cow<'a, [u8]>,
    /// The letter that stands for its type.
    pub kind: u8,
    pub value: Cow<'a, [u8]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Properties<'a> {
    values: [Option<Cow<'a, [u8]>>; 14],
    pub table: Vec<Field<'a>>,
}

pub(crate) fn take_short<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = *rest.split_off_first()?;
    rest.split_off(..length.into())
}

fn take_long<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = unsigned(rest.split_off(..4)?);
    rest.split_off(..length as usize)
}

pub(crate) fn unsigned(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn has_length(kind: u8) -> bool {
    matches!(kind, b'S' | b'x' | b'A' | b'F')
}

fn take_value<'a>(rest: &mut &'a [u8], name: &'a [u8]) -> Option<Field<'a>> {
    let kind = *rest.split_off_first()?;
    let value = match kind {
        _ if has_length(kind) => take_long(rest),
        b'V' => rest.split_off(..0),
        b't' | b'b' | b'B' => rest.split_off(..1),
        b's' | b'U' | b'u' => rest.split_off(..2),
        b'I' | b'i' | b'f' => rest.split_off(..4),
        b'D' => rest.split_off(..5),
        b'l' | b'L' | b'd' | b'T' => rest.split_off(..8),
        _ => None,
    };
    Some(Field { name: name.into(), kind, value: value?.into() })
}

fn take_entries(mut rest: &[u8], are_named: bool) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::with_capacity(10);
    while !rest.is_empty() {
        let name = if are_named { take_short(&mut rest)? } else { &[] };
        fields.push(take_value(&mut rest, name)?);
    }
    Some(fields)
}

pub(crate) fn parse_table(entries: &[u8]) -> Option<Vec<Field<'_>>> {
    take_entries(entries, true)
}

pub(crate) fn find<'f, 'a>(table: &'f [Field<'a>], name: &str) -> Option<&'f Field<'a>> {
    table.iter().find(|field| *field.name == *name.as_bytes())
}

impl<'a> Field<'a> {
    pub fn text(name: &'a str, value: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { name: name.as_bytes().into(), kind: b'S', value: value.into() }
    }

    /// The entries of a table or the items of an array. Anything else has none.
    pub fn entries(&self) -> Vec<Field<'_>> {
        let entries = matches!(self.kind, b'A' | b'F').then_some(&*self.value);
        entries.and_then(|bytes| take_entries(bytes, self.kind == b'F')).unwrap_or_default()
    }

    /// The value as a header has it: bytes as they are, and anything else as text.
    pub fn shown(&self) -> Option<Cow<'_, [u8]>> {
        match self.kind {
            b'V' => None,
            b'S' | b'x' => Some(Cow::Borrowed(&self.value)),
            _ => Some(self.render().into_bytes().into()),
        }
    }

    pub fn render(&self) -> String {
        self.render_at(0)
    }

    fn render_at(&self, depth: usize) -> String {
        let (bytes, number) = (&*self.value, || unsigned(&self.value));
        let list = |show: &dyn Fn(&Field) -> String| {
            Vec::from_iter(self.entries().iter().map(show)).join(", ")
        };
        match self.kind {
            b't' => (number() != 0).to_string(),
            b'b' => (number() as i8).to_string(),
            b's' | b'U' => (number() as i16).to_string(),
            b'I' => (number() as i32).to_string(),
            b'l' | b'L' => (number() as i64).to_string(),
            b'B' | b'u' | b'i' | b'T' => number().to_string(),
            b'f' => f32::from_bits(number() as u32).to_string(),
            b'd' => f64::from_bits(number()).to_string(),
            b'D' => format!("{}e-{}", number() as u32, number() >> 32),
            b'A' | b'F' if depth >= DEEPEST_SHOWN => "…".to_owned(),
            b'A' => format!("[{}]", list(&|item| item.render_at(depth + 1))),
            b'F' => {
                let entry = |field: &Field| {
                    let name = String::from_utf8_lossy(&field.name);
                    format!("{name}: {}", field.render_at(depth + 1))
                };
                format!("{{{}}}", list(&entry))
            }
            _ => String::from_utf8_lossy(bytes).into_owned(),
        }
    }

    pub fn size(&self) -> usize {
        self.name.len() + 6 + self.value.len()
    }

    /// The name has at most 255 bytes.
    pub fn encode(&self, into: &mut Vec<u8>) {
        into.push(self.name.len() as u8);
        into.extend_from_slice(&self.name);
        into.push(self.kind);
        if has_length(self.kind) {
            into.extend_from_slice(&(self.value.len() as u32).to_be_bytes());
        }
        into.extend_from_slice(&self.value);
    }
}

impl<'a> Properties<'a> {
    pub fn parse(mut rest: &'a [u8]) -> Result<Self> {
        let mut read = || {
            let (flags, mut properties) = (unsigned(rest.split_off(..2)?), Self::default());
            for place in (0..14).filter(|place| flags & 0x8000 >> place != 0) {
                match width(place) {
                    _ if place == TABLE_PLACE => {
                        properties.table = parse_table(take_long(&mut rest)?)?
                    }
                    Some(width) => properties.values[place] = Some(rest.split_off(..width)?.into()),
                    None => properties.values[place] = Some(take_short(&mut rest)?.into()),
                }
            }
            rest.is_empty().then_some(properties)
        };
        read().ok_or_else(|| {
            let text =
                "a message's AMQP properties are cut short, or have a header of an unknown type";
            Error::new(ErrorKind::Format, text)
        })
    }

    pub fn get(&self, property: Property) -> Option<&[u8]> {
        self.values[property as usize].as_deref()
    }

    /// As a header has it: a number is in decimal.
    pub fn shown(&self, property: Property) -> Option<Cow<'_, [u8]>> {
        let (value, is_number) = (self.get(property)?, width(property as usize).is_some());
        Some(if is_number { unsigned(value).to_string().into_bytes().into() } else { value.into() })
    }

    /// Takes what [`shown`](Self::shown) gives. Returns whether the property can hold it.
    pub fn set(&mut self, property: Property, shown: Cow<'a, [u8]>) -> bool {
        let number = |width: usize| {
            let bytes = str::from_utf8(&shown).ok()?.parse::<u64>().ok()?.to_be_bytes();
            let (unused, used) = bytes.split_at(8 - width);
            (unsigned(unused) == 0).then(|| used.to_vec().into())
        };
        let value = match width(property as usize) {
            Some(width) => number(width),
            None => (shown.len() <= 255).then_some(shown),
        };
        value.map(|value| self.values[property as usize] = Some(value)).is_some()
    }

    pub fn take(&mut self, property: Property) -> Option<Cow<'a, [u8]>> {
        self.values[property as usize].take()
    }

    pub fn persistent() -> Self {
        let mut properties = Self::default();
        properties.values[Property::DeliveryMode as usize] = Some(Cow::Borrowed(&[2]));
        properties
    }

    /// The value of a header that is a string.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        find(&self.table, name).filter(|field| field.kind == b'S').map(|field| &*field.value)
    }

    /// The value of a header that is a number, or a number as text.
    pub fn number(&self, name: &str) -> Option<u64> {
        find(&self.table, name)?.render().parse().ok()
    }

    /// Adds a header, in place of any of its name.
    pub fn insert(&mut self, field: Field<'a>) {
        self.table.retain(|other| other.name != field.name);
        self.table.push(field);
    }

    /// Takes over each property and header that `other` has.
    pub fn merge(&mut self, other: Self) {
        for (own, new) in self.values.iter_mut().zip(other.values) {
            *own = new.or(own.take());
        }
        other.table.into_iter().for_each(|field| self.insert(field));
    }

    pub fn table_size(&self) -> usize {
        self.table.iter().map(Field::size).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut bytes, mut flags) = (Vec::with_capacity(self.table_size() + 96), 0_u16);
        bytes.extend([0, 0]);
        for (place, value) in self.values.iter().enumerate() {
            if place == TABLE_PLACE {
                let start = bytes.len() + 4;
                bytes.resize(start, 0);
                self.table.iter().for_each(|field| field.encode(&mut bytes));
                let length = (bytes.len() - start) as u32;
                bytes[start - 4..start].copy_from_slice(&length.to_be_bytes());
            } else if let Some(value) = value {
                bytes.extend(width(place).is_none().then_some(value.len() as u8));
                bytes.extend_from_slice(value);
            } else {
                continue;
            }
            flags |= 0x8000 >> place;
        }
        bytes[..2].copy_from_slice(&flags.to_be_bytes());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_table_of_any_depth_is_kept_and_shown_in_part() {
        let mut field = Field::text("a", &b"x"[..]);
        for _ in 0..10_000 {
            let mut value = Vec::new();
            field.encode(&mut value);
            field = Field { kind: b'F', value: value.into(), ..field };
        }
        let properties = Properties { table: vec![field], ..Properties::persistent() };
        assert_eq!(Properties::parse(&properties.encode()).unwrap(), properties);
        assert!(properties.table[0].render().starts_with("{a: {a: "));
    }

    proptest! {
        #[test]
        fn whatever_is_read_is_written_back(bytes in prop::collection::vec(0..4_u8, 0..12), flags: u16) {
            let bytes = [&flags.to_be_bytes()[..], &bytes].concat();
            if let Ok(properties) = Properties::parse(&bytes) {
                let again = properties.encode();
                prop_assert_eq!(Properties::parse(&again).unwrap(), properties);
            }
        }
    }
}
