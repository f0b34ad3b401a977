//! Debezium's stand-in for a value that did not change and was not sent, in each form that it takes.

use md5::{Digest, Md5};

use crate::value::Value;

pub const DEFAULT_PLACEHOLDER: &str = "__debezium_unavailable_value";

pub struct Placeholder {
    bytes: Vec<u8>,
    /// As text, as encoded bytes, and as an hstore.
    texts: Vec<String>,
    /// Bit `n` is set if one of `texts` is `n` long, modulo 64, which rules out nearly every string at once.
    lengths: u64,
    uuid: String,
}

impl Placeholder {
    /// From Debezium's `unavailable.value.placeholder`.
    pub fn new(setting: &str) -> Placeholder {
        let bytes = setting.strip_prefix("hex:").and_then(crate::unhex).unwrap_or_else(|| setting.into());
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let texts = vec![
            base64_simd::STANDARD.encode_to_string(&bytes),
            base64_simd::URL_SAFE.encode_to_string(&bytes),
            faster_hex::hex_string(&bytes),
            Value::Struct(vec![(text.as_str().into(), Value::text(&text))]).to_json(),
            text,
        ];
        let lengths = texts.iter().fold(0, |bits, text| bits | 1 << (text.len() % 64));
        let uuid = uuid::Builder::from_md5_bytes(Md5::digest(&bytes).into()).into_uuid().to_string();
        Placeholder { bytes, texts, lengths, uuid }
    }

    pub fn matches(&self, value: &Value) -> bool {
        match value {
            Value::Text(text) => self.is_text(text),
            Value::Bytes(_) | Value::List(_) | Value::Struct(_) | Value::Map(_) => self.is_composite(value),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn is_text(&self, text: &str) -> bool {
        self.lengths >> (text.len() % 64) & 1 == 1 && self.texts.iter().any(|own| own == text)
    }

    fn is_composite(&self, value: &Value) -> bool {
        match value {
            Value::Bytes(bytes) => **bytes == self.bytes,
            Value::List(items) => match &items[..] {
                [only @ (Value::Text(_) | Value::Bytes(_))] => self.matches(only) || only.as_str() == Some(&self.uuid),
                _ => items.iter().map(Value::as_int).eq(self.bytes.iter().map(|byte| Some((*byte as i8).into()))),
            },
            Value::Struct(members) => {
                matches!(&members[..], [(name, value)] if self.is_text(name) && self.matches(value))
            }
            Value::Map(entries) => matches!(&entries[..], [(key, value)] if self.matches(key) && self.matches(value)),
            _ => false,
        }
    }
}
