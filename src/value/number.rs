//! Numbers as digits, so that none is lost on the way between integers, floats and decimals.

use std::borrow::Cow;

use num_bigint::BigInt;

use super::Value;

/// The most digits in a DuckDB or Arrow decimal.
pub const MAX_PRECISION: u8 = 38;

/// Up to here a double holds every integer.
pub const MAX_SAFE_INTEGER: u64 = 1 << 53;

/// Any number of so many digits comes back unchanged from a double.
const SAFE_DIGITS: usize = 15;

/// More zeros than this are written as an exponent, so that `1e999999999` stays small.
const MAX_PADDING: i64 = 64;

/// PostgreSQL's widest `numeric` takes about 61,000 bytes. Printing one takes time that grows faster than its size.
const MAX_UNSCALED_BYTES: usize = 65_536;

pub const POWERS_OF_TEN: [i128; 39] = {
    let mut powers = [1; 39];
    let mut n = 1;
    while n < powers.len() {
        powers[n] = powers[n - 1] * 10;
        n += 1;
    }
    powers
};

/// A finite number as `digits × 10^exponent`, with no leading or trailing zeros. Equal numbers have equal parts.
#[derive(Debug, PartialEq, Eq)]
pub struct Digits {
    negative: bool,
    digits: String,
    exponent: i64,
}

impl Digits {
    pub fn parse(text: &str) -> Option<Digits> {
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, i64::from(exponent.parse::<i32>().ok()?)),
            None => (text, 0),
        };
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let mut digits = [whole, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|b| b.is_ascii_digit()) {
            return None;
        }
        let kept = digits.trim_end_matches('0').len();
        let exponent = if kept == 0 { 0 } else { exponent - fraction.len() as i64 + (digits.len() - kept) as i64 };
        digits.truncate(kept);
        digits.drain(..kept - digits.trim_start_matches('0').len());
        Some(Digits { negative: kept > 0 && mantissa.starts_with('-'), digits, exponent })
    }

    pub fn of(value: &Value) -> Option<Digits> {
        match value {
            Value::Int(n) => Digits::parse(itoa::Buffer::new().format(*n)),
            Value::Float32(n) => Digits::parse(ryu::Buffer::new().format(*n)),
            Value::Float(n) => Digits::parse(ryu::Buffer::new().format(*n)),
            Value::Decimal(n, scale) => Some(Digits::parse(itoa::Buffer::new().format(*n))?.scaled((*scale).into())),
            Value::Number(text) => Digits::parse(text),
            _ => None,
        }
    }

    /// This number divided by `10^scale`.
    pub fn scaled(mut self, scale: i64) -> Digits {
        if !self.digits.is_empty() {
            self.exponent -= scale;
        }
        self
    }

    /// How many digits stand before the point, and after it.
    pub fn size(&self) -> (i64, i64) {
        ((self.digits.len() as i64 + self.exponent).max(0), (-self.exponent).max(0))
    }

    /// The number times `10^scale`, if that is a whole number that fits.
    pub fn unscaled(&self, scale: u8) -> Option<i128> {
        if self.digits.is_empty() {
            return Some(0);
        }
        let factor = POWERS_OF_TEN.get(usize::try_from(self.exponent + i64::from(scale)).ok()?)?;
        let magnitude = self.digits.parse::<i128>().ok()?.checked_mul(*factor)?;
        Some(if self.negative { -magnitude } else { magnitude })
    }

    /// The double that prints as this very number.
    pub fn to_float(&self) -> Option<f64> {
        let float: f64 = fast_float2::parse(self.to_string()).ok()?;
        (Digits::of(&Value::Float(float))? == *self).then_some(float)
    }
}

impl std::fmt::Display for Digits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (sign, digits) = (if self.negative { "-" } else { "" }, self.digits.as_str());
        let point = digits.len() as i64 + self.exponent;
        match (self.exponent, point) {
            _ if digits.is_empty() => f.write_str("0"),
            (zeros @ 0..=MAX_PADDING, _) => write!(f, "{sign}{digits}{}", "0".repeat(zeros as usize)),
            (..0, 1..) => write!(f, "{sign}{}.{}", &digits[..point as usize], &digits[point as usize..]),
            (..0, _) if -point <= MAX_PADDING => write!(f, "{sign}0.{}{digits}", "0".repeat(-point as usize)),
            _ if digits.len() == 1 => write!(f, "{sign}{digits}e{}", point - 1),
            _ => write!(f, "{sign}{}.{}e{}", &digits[..1], &digits[1..], point - 1),
        }
    }
}

/// The double of a JSON number, if it has too few digits for one to be lost.
#[inline]
pub fn short_float(text: &[u8]) -> Option<f64> {
    fast_float2::parse::<f64, _>(text).ok().filter(|float| text.len() <= SAFE_DIGITS && float.is_normal())
}

/// A JSON number in the plainest form that keeps every digit.
pub fn infer(text: &str) -> Option<Value<'static>> {
    let plain = !text.bytes().any(|b| b | 0x20 == b'e');
    if plain && !text.as_bytes().contains(&b'.') && text != "-0" {
        if let Ok(n) = text.parse() {
            return Some(Value::Int(n));
        }
        let digits = Digits::parse(text)?;
        let whole = digits.unscaled(0).filter(|_| digits.size().0 <= MAX_PRECISION.into());
        return Some(whole.map_or_else(|| Value::Number(digits.to_string().into()), |n| Value::Decimal(n, 0)));
    }
    let float: f64 = fast_float2::parse(text).ok()?;
    if short_float(text.as_bytes()).is_some() || ryu::Buffer::new().format(float) == text {
        return Some(Value::Float(float));
    }
    let digits = Digits::parse(text)?;
    // Java before 19 prints some doubles with a digit too many, as in 4.9E-324. Those are still that double.
    let printed_by_java = || {
        let places = digits.digits.len().saturating_sub(1);
        !plain && places < 18 && Digits::parse(&format!("{float:.places$e}")).as_ref() == Some(&digits)
    };
    let same = Digits::of(&Value::Float(float)).as_ref() == Some(&digits) || printed_by_java();
    Some(if same { Value::Float(float) } else { Value::Number(digits.to_string().into()) })
}

/// A number in decimal notation, with the scale that it is written with.
pub fn exact(text: &str) -> Option<Value<'static>> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let small = || {
        let magnitude: i128 = whole.strip_prefix('-').unwrap_or(whole).parse::<u64>().ok()?.into();
        let below_one: u64 = if fraction.is_empty() { 0 } else { fraction.parse().ok()? };
        let unscaled = magnitude * POWERS_OF_TEN[..19].get(fraction.len())? + i128::from(below_one);
        Some(Value::Decimal(if whole.starts_with('-') { -unscaled } else { unscaled }, fraction.len() as u8))
    };
    let quick = if text.contains('+') { None } else { small() };
    quick.or_else(|| Some(Value::Number(Digits::parse(text)?.to_string().into())))
}

/// NaN and the infinities, as JSON has them in strings.
pub fn non_finite(text: &str) -> Option<f64> {
    match text {
        "NaN" => Some(f64::NAN),
        "Infinity" => Some(f64::INFINITY),
        "-Infinity" => Some(f64::NEG_INFINITY),
        _ => None,
    }
}

pub fn non_finite_text(float: f64) -> Option<&'static str> {
    match float {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => float.is_nan().then_some("NaN"),
    }
}

/// A decimal from its unscaled integer in big-endian two's complement.
pub fn from_unscaled_bytes(bytes: &[u8], scale: i32) -> Option<Value<'static>> {
    if bytes.is_empty() || bytes.len() > MAX_UNSCALED_BYTES {
        return None;
    }
    if let (..=16, Ok(scale @ ..=MAX_PRECISION)) = (bytes.len(), u8::try_from(scale)) {
        let sign = i128::from(bytes[0] as i8 >> 7);
        return Some(Value::Decimal(bytes.iter().fold(sign, |n, byte| n << 8 | i128::from(*byte)), scale));
    }
    let digits = Digits::parse(&BigInt::from_signed_bytes_be(bytes).to_string())?;
    Some(Value::Number(Cow::Owned(digits.scaled(scale.into()).to_string())))
}

pub fn write_decimal(out: &mut Vec<u8>, unscaled: i128, scale: u8) {
    let mut buffer = itoa::Buffer::new();
    let digits = match u64::try_from(unscaled.unsigned_abs()) {
        Ok(small) => buffer.format(small),
        Err(_) => buffer.format(unscaled.unsigned_abs()),
    };
    let (whole, fraction) = digits.as_bytes().split_at(digits.len().saturating_sub(scale.into()));
    if unscaled < 0 {
        out.push(b'-');
    }
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.resize(out.len() + usize::from(scale) - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_numbers_print_alike() {
        for (text, want) in [
            ("001.500", "1.5"),
            ("-0.00", "0"),
            ("12e3", "12000"),
            ("-1.25E-3", "-0.00125"),
            ("15e299", "1.5e300"),
            ("1e-999999999", "1e-999999999"),
        ] {
            assert_eq!(Digits::parse(text).unwrap().to_string(), want);
        }
    }

    #[test]
    fn a_number_is_a_double_only_if_no_digit_is_lost() {
        assert_eq!(infer("0.1"), Some(Value::Float(0.1)));
        assert_eq!(infer("4.9E-324"), Some(Value::Float(5e-324)));
        assert_eq!(infer("0.10000000000000001"), Some(Value::Number("0.10000000000000001".into())));
        assert_eq!(infer("1e999"), Some(Value::Number("1e999".into())));
        assert_eq!(infer("18446744073709551615"), Some(Value::Decimal(u64::MAX.into(), 0)));
    }
}
