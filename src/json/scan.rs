//! Finding where a JSON value ends, and checking its syntax on the way.

use wide::u8x16;

use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sort {
    Null,
    True,
    False,
    /// Digits alone, perhaps after a minus.
    Integer,
    Number,
    /// A string that is its own bytes.
    Ascii,
    /// A string with no escapes, yet to be checked for UTF-8.
    Unicode,
    Escaped,
    Object,
    Array,
    /// An object that the caller knows by its bytes, under `link`.
    Remembered,
    /// A value of another format, which its own reader explains by `link`.
    Foreign,
}

/// Where a value lies. A string's quotes are outside it.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub sort: Sort,
    pub start: u32,
    pub end: u32,
    /// For the caller: what it has made of this value, or 0.
    pub link: u32,
}

impl Token {
    #[inline(always)]
    pub fn new(sort: Sort, start: usize, end: usize) -> Token {
        Token { sort, start: start as u32, end: end as u32, link: 0 }
    }

    #[inline(always)]
    pub fn bytes(self, input: &[u8]) -> &[u8] {
        &input[self.start as usize..self.end as usize]
    }

    #[inline(always)]
    pub fn is_string(self) -> bool {
        matches!(self.sort, Sort::Ascii | Sort::Unicode | Sort::Escaped)
    }
}

/// A syntax error: what should have stood at an offset.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub at: u32,
    pub what: &'static &'static str,
}

impl Expected {
    pub const SHALLOWER: &'static &'static str = &"at most 128 levels of nesting";

    #[cold]
    pub fn at<T>(at: usize, what: &'static &'static str) -> Scan<T> {
        Err(Expected { at: at as u32, what })
    }
}

pub type Scan<T> = Result<T, Expected>;

/// Looks at sixteen bytes from `at`. Past the end they are NULs, which end every token.
#[inline(always)]
fn with_block<T>(input: &[u8], at: usize, look: impl Fn(u8x16) -> T) -> T {
    #[cold]
    #[inline(never)]
    fn padded<T>(input: &[u8], at: usize, look: impl Fn(u8x16) -> T) -> T {
        look(u8x16::from_array(std::array::from_fn(|index| input.get(at + index).copied().unwrap_or(0))))
    }
    match input.get(at..).and_then(<[u8]>::first_chunk) {
        Some(bytes) => look(u8x16::from_array(*bytes)),
        None => padded(input, at, look),
    }
}

#[inline(always)]
pub fn skip_space(input: &[u8], mut at: usize) -> usize {
    while let Some(b' ' | b'\n' | b'\r' | b'\t') = input.get(at) {
        at += 1;
    }
    at
}

/// The string whose opening quote is at `quote`, and the offset after it.
#[inline(always)]
fn string(input: &[u8], quote: usize) -> Scan<(Token, usize)> {
    let (mut at, mut high, mut escaped) = (quote + 1, 0, false);
    loop {
        let (stops, top_bits) = with_block(input, at, |bytes| {
            let is = |byte| bytes.simd_eq(u8x16::splat(byte));
            let control = bytes.min(u8x16::splat(0x1f)).simd_eq(bytes);
            ((is(b'"') | is(b'\\') | control).to_bitmask(), bytes.to_bitmask())
        });
        if stops == 0 {
            high |= top_bits;
            at += 16;
            continue;
        }
        high |= top_bits & (stops ^ (stops - 1));
        at += stops.trailing_zeros() as usize;
        match input.get(at) {
            Some(b'"') => {
                let plain = if high == 0 { Sort::Ascii } else { Sort::Unicode };
                return Ok((Token::new(if escaped { Sort::Escaped } else { plain }, quote + 1, at), at + 1));
            }
            Some(b'\\') if input.get(at + 1).is_some_and(|next| *next >= b' ') => (at, escaped) = (at + 2, true),
            _ => return Expected::at(at, &"the string's closing quote"),
        }
    }
}

#[inline(always)]
fn skip_digits(input: &[u8], mut at: usize) -> usize {
    loop {
        let digits = with_block(input, at, |bytes| {
            let offsets = bytes - u8x16::splat(b'0');
            offsets.min(u8x16::splat(9)).simd_eq(offsets).to_bitmask()
        });
        if digits != 0xffff {
            return at + digits.trailing_ones() as usize;
        }
        at += 16;
    }
}

#[inline(always)]
fn number(input: &[u8], start: usize) -> Scan<(Token, usize)> {
    let digits = |from: usize| match skip_digits(input, from) {
        end if end == from => Expected::at(from, &"a digit"),
        end => Ok(end),
    };
    let first = start + usize::from(input[start] == b'-');
    let whole = digits(first)?;
    if input[first] == b'0' && whole > first + 1 {
        return Expected::at(first, &"a number with no leading zero");
    }
    let mut end = whole;
    if input.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if let Some(b'e' | b'E') = input.get(end) {
        end = digits(end + 1 + usize::from(matches!(input.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Ok((Token::new(if end == whole { Sort::Integer } else { Sort::Number }, start, end), end))
}

/// The value that starts exactly at `at`, inside `depth` others, and the offset after it.
#[inline(always)]
pub fn value(input: &[u8], at: usize, depth: usize) -> Scan<(Token, usize)> {
    let word = |sort, word: &[u8]| match input.get(at..at + word.len()) {
        Some(found) if found == word => Ok((Token::new(sort, at, at + word.len()), at + word.len())),
        _ => Expected::at(at, &"a value"),
    };
    match input.get(at) {
        Some(b'"') => string(input, at),
        Some(b'0'..=b'9' | b'-') => number(input, at),
        Some(b'n') => word(Sort::Null, b"null"),
        Some(b't') => word(Sort::True, b"true"),
        Some(b'f') => word(Sort::False, b"false"),
        Some(b'{' | b'[') => container(input, at, depth),
        _ => Expected::at(at, &"a value"),
    }
}

/// [`value`] for the common case. It says nothing of what is wrong, which keeps its result in registers.
#[inline(always)]
pub fn scalar(input: &[u8], at: usize) -> Option<(Token, usize)> {
    if matches!(input.get(at)?, b'{' | b'[') { None } else { value(input, at, 0).ok() }
}

#[inline(never)]
fn container(input: &[u8], start: usize, depth: usize) -> Scan<(Token, usize)> {
    let sort = if input[start] == b'{' { Sort::Object } else { Sort::Array };
    let end = entries(input, start, depth, |_, at| Ok(value(input, at, depth + 1)?.1))?;
    Ok((Token::new(sort, start, end), end))
}

/// Walks the object or array at `start`. `visit` gets each member's name and the offset of its value, and returns
/// the offset after that value.
#[inline(always)]
pub(super) fn entries(
    input: &[u8],
    start: usize,
    depth: usize,
    mut visit: impl FnMut(Option<Token>, usize) -> Scan<usize>,
) -> Scan<usize> {
    if depth >= limits::NESTING {
        return Expected::at(start, Expected::SHALLOWER);
    }
    let is_object = input[start] == b'{';
    let closer = if is_object { b'}' } else { b']' };
    let mut at = skip_space(input, start + 1);
    if input.get(at) == Some(&closer) {
        return Ok(at + 1);
    }
    loop {
        let mut name = None;
        if is_object {
            let (token, value_at) = Token::name(input, at)?;
            (name, at) = (Some(token), value_at);
        }
        at = skip_space(input, visit(name, at)?);
        match input.get(at) {
            Some(b',') => at = skip_space(input, at + 1),
            Some(byte) if *byte == closer => return Ok(at + 1),
            _ => {
                return Expected::at(
                    at,
                    if is_object { &"a comma or a closing brace" } else { &"a comma or a closing bracket" },
                );
            }
        }
    }
}

impl Token {
    /// The member name at `at`, and the offset of its value.
    pub fn name(input: &[u8], at: usize) -> Scan<(Token, usize)> {
        if input.get(at) != Some(&b'"') {
            return Expected::at(at, &"a name in double quotes");
        }
        let (name, end) = string(input, at)?;
        match skip_space(input, end) {
            colon if input.get(colon) == Some(&b':') => Ok((name, skip_space(input, colon + 1))),
            other => Expected::at(other, &"a colon"),
        }
    }
}
