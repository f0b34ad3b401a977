//! How a value that was sent is read: from what JSON or Avro carried to what it means.

use std::borrow::Cow;

use crate::config::{BinaryMode, DecimalMode};
use crate::value::number::{self, Digits};
use crate::value::temporal::{self, INFINITE_DAYS, NANOS_PER_SECOND, Unit};
use crate::value::{Interval, Moment, Type, Value};

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// There is no schema, so the value is kept as it was sent.
    AsSent,
    Bool,
    Int,
    Float32,
    Float64,
    Text,
    Json,
    Uuid,
    Bytes(BinaryMode),
    /// Little-endian bytes, into so many binary digits.
    Bits(usize),
    /// A decimal in any of its forms. Text is read as `mode` says, and bytes need a `scale`.
    Decimal {
        scale: Option<i32>,
        mode: Option<DecimalMode>,
    },
    Date,
    Time(Unit),
    Timestamp(Unit),
    Instant(Unit),
    Duration(Unit),
    /// The parts of a time with a zone, which is kept as text.
    ZonedTime,
    List(Box<Reading>),
    Struct(Vec<(String, Reading)>),
    Map(Box<Reading>, Box<Reading>),
}

/// How a string carries bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    Base64,
    /// One character a byte, as in Avro's JSON encoding.
    Latin1,
}

/// What was expected instead, and what to do about it.
#[derive(Clone, Copy)]
pub struct Misread(pub &'static (&'static str, &'static str));

const MEND: &str = "mend the event, or set such events aside with --on-error reject";

macro_rules! expected {
    ($what:literal) => {
        Misread(&($what, MEND))
    };
}

type Read<'a> = Result<Value<'a>, Misread>;

impl Reading {
    /// Whether the value means just what it is.
    #[inline(always)]
    pub fn keeps(&self, value: &Value) -> bool {
        matches!(
            (self, value),
            (_, Value::Null)
                | (Reading::AsSent | Reading::Int, Value::Int(_))
                | (Reading::AsSent | Reading::Text, Value::Text(_))
                | (Reading::AsSent | Reading::Bool, Value::Bool(_))
                | (Reading::AsSent | Reading::Float64, Value::Float(_))
                | (Reading::Float32, Value::Float32(_))
        )
    }

    pub fn read<'a>(&self, value: Value<'a>, carrier: Carrier) -> Read<'a> {
        if self.keeps(&value) {
            return Ok(value);
        }
        match self {
            Reading::AsSent => as_sent(value).ok_or(expected!("a number with a smaller exponent")),
            Reading::Bool => value.coerce(&Type::Bool).ok_or(expected!("true or false")),
            Reading::Int => integer(value).ok_or(expected!("an integer")),
            Reading::Float32 => float(&value).map(Value::Float32).ok_or(expected!("a 32-bit float")),
            Reading::Float64 => float(&value).map(Value::Float).ok_or(expected!("a float")),
            Reading::Text => Err(expected!("a string")),
            Reading::Json => match value {
                Value::Text(text) if crate::json::is_document(&text) => Ok(Value::Json(text)),
                Value::Text(_) => Ok(value),
                _ => Ok(Value::Json(value.to_json().into())),
            },
            Reading::Uuid => match value {
                Value::Text(ref text) => {
                    Ok(uuid::Uuid::try_parse(text).map_or(value, |id| Value::Uuid(id.into_bytes())))
                }
                _ => value.coerce(&Type::Uuid).ok_or(expected!("a UUID")),
            },
            Reading::Bytes(mode) => bytes(value, *mode, carrier).map(Value::Bytes),
            Reading::Bits(length) => bytes(value, BinaryMode::Bytes, carrier).map(|bytes| bits(&bytes, *length)),
            Reading::Decimal { scale, mode } => decimal(value, *scale, *mode, carrier),
            Reading::Date => date(&value).ok_or(expected!("a date, as days or ISO text")),
            Reading::Time(unit) => time(&value, *unit).map(Value::Time).ok_or(expected!("a time of day")),
            Reading::Timestamp(unit) => timestamp(&value, *unit, Value::Timestamp).ok_or(expected!("a timestamp")),
            Reading::Instant(unit) => timestamp(&value, *unit, Value::Instant).ok_or(expected!("a timestamp")),
            Reading::Duration(unit) => duration(&value, *unit).map(Value::Interval).ok_or(expected!("an interval")),
            Reading::ZonedTime => zoned_time(&value).ok_or(expected!("a time with its offset")),
            Reading::List(item) => match value {
                Value::List(items) => {
                    items.into_iter().map(|v| item.read(v, carrier)).collect::<Result<_, _>>().map(Value::List)
                }
                _ => Err(expected!("an array")),
            },
            Reading::Struct(fields) => {
                let Value::Struct(members) = value else { return Err(expected!("an object")) };
                let member = |(name, value): (Cow<'a, str>, Value<'a>)| {
                    let field = fields.iter().find(|(own, _)| own.eq_ignore_ascii_case(&name));
                    Ok((name, field.ok_or(expected!("only the members that its type has"))?.1.read(value, carrier)?))
                };
                members.into_iter().map(member).collect::<Result<_, _>>().map(Value::Struct)
            }
            Reading::Map(keys, values) => {
                let entry = |(key, value)| Ok((keys.read(key, carrier)?, values.read(value, carrier)?));
                let entries = pairs(value).ok_or(expected!("an object or an array of pairs"))?;
                entries.into_iter().map(entry).collect::<Result<_, _>>().map(Value::Map)
            }
        }
    }
}

fn as_sent(value: Value<'_>) -> Option<Value<'_>> {
    Some(match value {
        Value::Number(text) => number::infer(&text)?,
        Value::Float32(n) => Value::Float(ryu::Buffer::new().format(n).parse().ok()?),
        Value::Bytes(bytes) => Value::text(base64_simd::STANDARD.encode_to_string(bytes)),
        Value::List(_) | Value::Struct(_) | Value::Map(_) => Value::Json(value.to_json().into()),
        _ => value,
    })
}

fn integer(value: Value<'_>) -> Option<Value<'_>> {
    match value {
        Value::Bool(b) => Some(Value::Int(b.into())),
        Value::Number(_) => Digits::of(&value)?.unscaled(0).map(|n| Value::Decimal(n, 0)),
        _ => None,
    }
}

/// The schema says that the source held a float of this width, so the nearest one is the value.
fn float<F: fast_float2::FastFloat + Into<f64> + Copy>(value: &Value) -> Option<F> {
    let parse = |text: &str| fast_float2::parse::<F, _>(text).ok();
    match value {
        Value::Number(text) => parse(text).filter(|n| (*n).into().is_finite()),
        Value::Text(text) => number::non_finite(text).and(parse(text)),
        Value::Int(n) => parse(itoa::Buffer::new().format(*n)),
        _ => None,
    }
}

fn latin1(text: &str) -> Option<Vec<u8>> {
    text.chars().map(|c| u8::try_from(c).ok()).collect()
}

fn bytes(value: Value<'_>, mode: BinaryMode, carrier: Carrier) -> Result<Cow<'_, [u8]>, Misread> {
    let decoded = match (value, mode) {
        (Value::Bytes(bytes), _) => return Ok(bytes),
        (Value::Text(text), BinaryMode::Bytes) if carrier == Carrier::Latin1 => latin1(&text),
        (Value::Text(text), BinaryMode::Bytes | BinaryMode::Base64) => base64_simd::STANDARD.decode_to_vec(&*text).ok(),
        (Value::Text(text), BinaryMode::Base64UrlSafe) => base64_simd::URL_SAFE.decode_to_vec(&*text).ok(),
        (Value::Text(text), BinaryMode::Hex) => crate::unhex(&text),
        _ => None,
    };
    decoded.map(Cow::Owned).ok_or(Misread(&("encoded bytes", "pass the connector's setting as --binary-handling-mode")))
}

/// A union's branch in Avro's JSON encoding that says it holds bytes.
pub fn latin1_bytes(text: &str) -> Option<Value<'static>> {
    latin1(text).map(|bytes| Value::Bytes(bytes.into()))
}

fn bits(bytes: &[u8], length: usize) -> Value<'static> {
    let digits: String = bytes.iter().rev().map(|byte| format!("{byte:08b}")).collect();
    let digits = digits.trim_start_matches('0');
    Value::text("0".repeat(length.saturating_sub(digits.len())) + digits)
}

fn decimal(value: Value<'_>, scale: Option<i32>, mode: Option<DecimalMode>, carrier: Carrier) -> Read<'_> {
    let unscaled = |bytes: &[u8], scale: Option<i32>| {
        let scale =
            scale.ok_or(Misread(&("a decimal whose scale is known", "declare its scale, as in DECIMAL(12,2)")))?;
        number::from_unscaled_bytes(bytes, scale).ok_or(expected!("a decimal of 1 to 65,536 bytes"))
    };
    let digits = |text: &str| match text {
        "NAN" | "NaN" => Some(Value::Number("NaN".into())),
        "POSITIVE_INFINITY" | "Infinity" => Some(Value::Number("Infinity".into())),
        "NEGATIVE_INFINITY" | "-Infinity" => Some(Value::Number("-Infinity".into())),
        _ => number::exact(text),
    };
    let decoded = match &value {
        Value::Int(_) | Value::Float(_) | Value::Float32(_) => return Ok(value),
        Value::Bytes(bytes) => return unscaled(bytes, scale),
        Value::Number(text) => digits(text),
        Value::Struct(_) => {
            let scale = value.member("scale").as_int().and_then(|scale| scale.try_into().ok());
            return decimal(value.member("value").clone(), scale, Some(DecimalMode::Precise), carrier);
        }
        Value::Text(text) => {
            let mut small = [0; 48];
            let encoded: Option<Cow<[u8]>> = match (mode, carrier) {
                (Some(DecimalMode::String | DecimalMode::Double), _) => None,
                (_, Carrier::Latin1) => latin1(text).map(Cow::Owned),
                _ if text.len() <= 64 => base64_simd::STANDARD
                    .decode(text.as_bytes(), base64_simd::Out::from_slice(&mut small))
                    .ok()
                    .map(|b| (&*b).into()),
                _ => base64_simd::STANDARD.decode_to_vec(&**text).ok().map(Cow::Owned),
            };
            let written = if mode == Some(DecimalMode::Precise) { None } else { digits(text) };
            match (encoded, written) {
                (Some(_), Some(_)) => {
                    return Err(Misread(&(
                        "a decimal in one clear form, not text that reads as both base64 and a number",
                        "pass the connector's setting, --decimal-handling-mode precise or string",
                    )));
                }
                (Some(bytes), None) => return unscaled(&bytes, scale),
                (None, written) => written,
            }
        }
        _ => None,
    };
    decoded.ok_or(expected!("a decimal"))
}

/// The sign of the infinity that a structured value stands for.
fn special(parts: &Value) -> Option<i32> {
    match parts.member("specialValue").as_str()? {
        "POSITIVE_INFINITY" => Some(1),
        "NEGATIVE_INFINITY" => Some(-1),
        _ => None,
    }
}

fn part(parts: &Value, name: &str) -> i128 {
    parts.member(name).as_int().unwrap_or(0).into()
}

/// Later versions count picoseconds, which no type here holds.
fn fraction_nanos(parts: &Value) -> Option<i128> {
    let picos = part(parts, "picoseconds");
    (picos % 1000 == 0).then(|| part(parts, "nanos") + picos / 1000)
}

fn offset_seconds(parts: &Value) -> Option<i64> {
    part(parts, "offsetSeconds").try_into().ok().filter(|n: &i64| n.abs() < 86_400)
}

fn structured_days(parts: &Value) -> Option<i64> {
    let (month, day) = (part(parts, "month").try_into().ok()?, part(parts, "day").try_into().ok()?);
    temporal::days_of(parts.member("year").as_int()?, month, day)
}

/// A date that no calendar has, such as MySQL's 0000-00-00, is kept as its text.
fn impossible_date(parts: &Value, clock: &str) -> Option<Value<'static>> {
    let (year, month, day) = (parts.member("year").as_int()?, part(parts, "month"), part(parts, "day"));
    Some(Value::text(format!("{year:04}-{month:02}-{day:02}{clock}")))
}

fn date(value: &Value) -> Option<Value<'static>> {
    /// PostgreSQL's dates end in the year 5874897. Debezium writes its infinities as dates beyond that.
    const LAST_DAY: i64 = 2_145_042_905;
    let days = match value {
        // What Debezium's count of days makes of those far dates, in the log and in a snapshot.
        Value::Int(-2_147_472_692 | -622_191_234) => i64::MAX,
        Value::Int(-2_147_472_691 | -625_821_272) => i64::MIN,
        Value::Int(days) => i32::try_from(*days).ok()?.into(),
        Value::Text(text) => temporal::parse_days(text)?,
        Value::Struct(_) => match special(value).map(|sign| i64::from(sign) * i64::MAX).or(structured_days(value)) {
            Some(days) => days,
            None => return impossible_date(value, ""),
        },
        _ => return None,
    };
    Some(Value::Date(if days.unsigned_abs() > LAST_DAY as u64 {
        days.signum() as i32 * INFINITE_DAYS
    } else {
        days as i32
    }))
}

fn time(value: &Value, unit: Unit) -> Option<i64> {
    match value {
        Value::Int(count) => count.checked_mul(unit.nanos()),
        Value::Text(text) => temporal::parse_clock(text),
        Value::Struct(_) => {
            let seconds = part(value, "hour") * 3600 + part(value, "minute") * 60 + part(value, "second");
            (seconds * i128::from(NANOS_PER_SECOND) + fraction_nanos(value)?).try_into().ok()
        }
        _ => None,
    }
}

fn zoned_time(value: &Value) -> Option<Value<'static>> {
    let offset = offset_seconds(value)?;
    let zone =
        format!("{}{:02}:{:02}", if offset < 0 { '-' } else { '+' }, offset.abs() / 3600, offset.abs() / 60 % 60);
    Some(Value::text(Value::Time(time(value, Unit::Nanos)?).to_text() + &zone))
}

fn timestamp(value: &Value, unit: Unit, wrap: fn(Moment) -> Value<'static>) -> Option<Value<'static>> {
    /// What the PostgreSQL driver has for the infinities. Some versions send these counts whatever the unit.
    const INFINITE: (i64, i64) = (-9_223_372_036_832_400_000, 9_223_372_036_825_200_000);
    let bounded = |count: i64| {
        if count >= INFINITE.1 {
            i64::MAX
        } else if count <= INFINITE.0 {
            i64::MIN
        } else {
            count
        }
    };
    let moment = match value {
        Value::Int(count) => Moment::new(bounded(*count), unit)?,
        Value::Text(text) => temporal::parse_moment(text)?,
        Value::Struct(_) => {
            let clock = time(value, unit)?;
            match (special(value), structured_days(value)) {
                (Some(sign), _) => Moment::of_date(sign * INFINITE_DAYS)?,
                (None, Some(days)) => Moment::at(days, clock.checked_sub(offset_seconds(value)? * NANOS_PER_SECOND)?)?,
                (None, None) => return impossible_date(value, &format!(" {}", Value::Time(clock).to_text())),
            }
        }
        _ => return None,
    };
    Some(wrap(if bounded(moment.micros) == moment.micros {
        moment
    } else {
        Moment::new(bounded(moment.micros), unit)?
    }))
}

fn duration(value: &Value, unit: Unit) -> Option<Interval> {
    match value {
        Value::Int(count) => Interval::of_nanos(i128::from(*count) * i128::from(unit.nanos())),
        Value::Text(text) => temporal::parse_interval(text),
        // Oracle's connector has been seen to send the count as a float.
        Value::Number(_) | Value::Float(_) => {
            Interval::of_nanos(Digits::of(value)?.unscaled(0)?.checked_mul(unit.nanos().into())?)
        }
        Value::Struct(_) => {
            let seconds = part(value, "hours") * 3600 + part(value, "minutes") * 60 + part(value, "seconds");
            let time = Interval::of_nanos(seconds * i128::from(NANOS_PER_SECOND) + fraction_nanos(value)?)?;
            let months = (part(value, "years") * 12 + part(value, "months")).try_into().ok()?;
            Some(Interval { months, days: (part(value, "days") + i128::from(time.days)).try_into().ok()?, ..time })
        }
        _ => None,
    }
}

/// A map's entries. Where its keys are not strings, JSON has it as pairs and Avro as records.
fn pairs(value: Value<'_>) -> Option<Vec<(Value<'_>, Value<'_>)>> {
    fn pair(entry: Value<'_>) -> Option<(Value<'_>, Value<'_>)> {
        match entry {
            Value::List(both) => <[Value; 2]>::try_from(both).ok().map(Into::into),
            Value::Struct(_) => Some((entry.member("key").clone(), entry.member("value").clone())),
            _ => None,
        }
    }
    match value {
        Value::Map(entries) => Some(entries),
        Value::Struct(members) => Some(members.into_iter().map(|(name, value)| (Value::Text(name), value)).collect()),
        Value::List(entries) => entries.into_iter().map(pair).collect(),
        _ => None,
    }
}
