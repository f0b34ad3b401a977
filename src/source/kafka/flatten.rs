//! Spice's `flatten_json`: `{"a": {"b": 1}}` becomes `{"a.b": 1}`, with every value as it was written.

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::limits;

/// `None` if it is no JSON object, which is for the decoder to say.
pub fn flatten(message: &[u8]) -> Option<Vec<u8>> {
    let mut flat = vec![b'{'];
    add(serde_json::from_slice(message).ok()?, "", 1, &mut flat).ok()?;
    flat.push(b'}');
    Some(flat)
}

fn add(object: &RawValue, prefix: &str, depth: usize, flat: &mut Vec<u8>) -> serde_json::Result<()> {
    for (name, value) in object.deserialize_map(Members)? {
        let name = format!("{prefix}{name}");
        if value.get().starts_with('{') && depth < limits::NESTING {
            add(value, &format!("{name}."), depth + 1, flat)?;
            continue;
        }
        flat.extend((flat.len() > 1).then_some(b','));
        serde_json::to_writer(&mut *flat, &name)?;
        flat.push(b':');
        flat.extend(value.get().as_bytes());
    }
    Ok(())
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect()
    }
}
