//! Tokens into values.

use std::borrow::Cow;

use super::scan::{Expected, Scan, Sort, Token, entries, skip_space, value};
use crate::value::Value;

/// The text of a string token.
#[inline(always)]
pub fn text(input: &[u8], token: Token) -> Scan<Cow<'_, str>> {
    ascii(input, token).map_or_else(|| checked_text(token.bytes(input), token), |text| Ok(text.into()))
}

#[inline(always)]
pub fn ascii(input: &[u8], token: Token) -> Option<&str> {
    let bytes = token.bytes(input);
    debug_assert!(token.sort != Sort::Ascii || bytes.is_ascii());
    // SAFETY: a string is called ASCII only if no byte in it has its top bit set.
    (token.sort == Sort::Ascii).then(|| unsafe { std::str::from_utf8_unchecked(bytes) })
}

fn checked_text(bytes: &[u8], token: Token) -> Scan<Cow<'_, str>> {
    let Ok(text) = simdutf8::basic::from_utf8(bytes) else { return Expected::at(token.start as usize, &"UTF-8 text") };
    if token.sort != Sort::Escaped {
        return Ok(text.into());
    }
    unescape(text).map_or_else(|| Expected::at(token.start as usize, &"a string with valid escapes"), |s| Ok(s.into()))
}

fn unescape(mut rest: &str) -> Option<String> {
    let unit = |text: &str| {
        text.as_bytes().get(..4)?.iter().try_fold(0, |n, digit| Some(n * 16 + char::from(*digit).to_digit(16)? as u16))
    };
    let mut plain = String::with_capacity(rest.len());
    while let Some(slash) = memchr::memchr(b'\\', rest.as_bytes()) {
        plain.push_str(&rest[..slash]);
        let (escape, mut length) = (*rest.as_bytes().get(slash + 1)?, 2);
        plain.push(match escape {
            b'"' | b'\\' | b'/' => escape.into(),
            b'n' => '\n',
            b't' => '\t',
            b'r' => '\r',
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'u' => {
                let second = rest.get(slash + 6..).and_then(|next| unit(next.strip_prefix("\\u")?));
                let c = char::decode_utf16([unit(&rest[slash + 2..])?].into_iter().chain(second)).next()?.ok()?;
                length = 6 * c.len_utf16();
                c
            }
            _ => return None,
        });
        rest = &rest[slash + length..];
    }
    plain.push_str(rest);
    Some(plain)
}

/// The value of an integer token, unless it is past 64 bits or is `-0`.
#[inline(always)]
pub fn integer(token_bytes: &[u8]) -> Option<i64> {
    atoi_simd::parse::<i64, false, false>(token_bytes).ok().filter(|n| *n != 0 || token_bytes.len() == 1)
}

/// A token as a value. Numbers other than 64-bit integers stay as they were written.
#[inline(always)]
pub fn token_value(input: &[u8], token: Token) -> Scan<Value<'_>> {
    let digits = || text(input, Token { sort: Sort::Ascii, ..token }).map(Value::Number);
    match token.sort {
        Sort::Ascii | Sort::Unicode | Sort::Escaped => text(input, token).map(Value::Text),
        Sort::Integer => integer(token.bytes(input)).map_or_else(digits, |n| Ok(Value::Int(n))),
        Sort::Number => digits(),
        Sort::Null => Ok(Value::Null),
        Sort::True => Ok(Value::Bool(true)),
        Sort::False => Ok(Value::Bool(false)),
        Sort::Object | Sort::Array | Sort::Remembered => Ok(tree(input, token.start as usize, 0, false)?.0),
        Sort::Foreign => Expected::at(token.start as usize, &"JSON"),
    }
}

fn tree(input: &[u8], at: usize, depth: usize, extended: bool) -> Scan<(Value<'_>, usize)> {
    if let Some(opener @ (b'{' | b'[')) = input.get(at) {
        let (mut members, mut items) = (Vec::new(), Vec::new());
        let end = entries(input, at, depth, |name, at| {
            let (value, end) = tree(input, at, depth + 1, extended)?;
            match name {
                Some(name) => members.push((text(input, name)?, value)),
                None => items.push(value),
            }
            Ok(end)
        })?;
        return Ok((if *opener == b'{' { Value::Struct(members) } else { Value::List(items) }, end));
    }
    match value(input, at, depth) {
        Ok((token, end)) => Ok((token_value(input, token)?, end)),
        Err(error) => (["NaN", "Infinity", "-Infinity"].into_iter())
            .find(|word| extended && input[at..].starts_with(word.as_bytes()))
            .map(|word| (Value::Struct(vec![("$numberDouble".into(), Value::text(word))]), at + word.len()))
            .ok_or(error),
    }
}

fn whole(input: &[u8], extended: bool) -> Scan<Value<'_>> {
    let (value, end) = tree(input, skip_space(input, 0), 0, extended)?;
    if skip_space(input, end) == input.len() { Ok(value) } else { Expected::at(end, &"nothing more") }
}

pub fn parse(input: &[u8]) -> Scan<Value<'_>> {
    whole(input, false)
}

/// MongoDB's extended JSON, whose legacy dialect writes NaN and the infinities bare.
pub fn parse_extended(input: &[u8]) -> Scan<Value<'_>> {
    whole(input, true)
}

/// Whether DuckDB takes this text as JSON.
pub fn is_document(text: &str) -> bool {
    let input = text.as_bytes();
    let plainly = value(input, skip_space(input, 0), 0).is_ok_and(|(_, end)| skip_space(input, end) == input.len());
    // The scan alone passes over escapes, and knows no bare NaN.
    (plainly && memchr::memchr(b'\\', input).is_none()) || parse_extended(input).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_serde_json_on_damaged_documents() {
        let seed =
            r#"{"a":[1,-0.5e+3,true,null,{}],"é\n":"x\ud83c\udf89\u00e9\"\\ a string past sixteen bytes","c":[]}"#;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = seed.as_bytes().to_vec();
            let at = random.usize(..bytes.len());
            match random.u8(..3) {
                0 => bytes.truncate(at),
                1 => drop(bytes.remove(at)),
                _ => bytes[at] = *random.choice(b"\"\\{}[],:0-.eu \n\xff").unwrap(),
            }
            let theirs = serde_json::from_slice::<serde_json::Value>(&bytes).map_err(|error| error.to_string());
            if !theirs.as_ref().is_err_and(|error| error.contains("out of range")) {
                let ours = parse(&bytes).ok().map(|value| serde_json::from_str(&value.to_json()).unwrap());
                assert_eq!(ours, theirs.ok(), "{}", String::from_utf8_lossy(&bytes));
            }
        }
    }
}
