//! Putting a value into another type, exactly or not at all.

use super::number::{self, Digits, MAX_SAFE_INTEGER, POWERS_OF_TEN};
use super::temporal::{self, NANOS_PER_DAY};
use super::{Interval, Moment, Type, Value};
use crate::json;

impl<'a> Value<'a> {
    /// The same value as `ty` holds it. Text is read in the forms that [`Value::write_text`] writes.
    pub fn coerce(self, ty: &Type) -> Option<Value<'a>> {
        Some(match (self, ty) {
            (Value::Null, _) => Value::Null,
            (same @ Value::Bool(_), Type::Bool)
            | (same @ Value::Text(_), Type::Text)
            | (same @ Value::Json(_), Type::Json)
            | (same @ Value::Uuid(_), Type::Uuid)
            | (same @ Value::Bytes(_), Type::Bytes)
            | (same @ Value::Date(_), Type::Date) => same,
            (Value::Int(n @ (0 | 1)), Type::Bool) => Value::Bool(n == 1),
            (Value::Bool(b), Type::Int16 | Type::Int32 | Type::Int64) => Value::Int(b.into()),
            (value, _) if ty.is_number() => value.into_number(ty)?,
            (Value::Bytes(bytes), Type::Uuid) => Value::Uuid((*bytes).try_into().ok()?),
            (Value::Bytes(_), _) => return None,
            (Value::Json(text) | Value::Number(text), Type::Text) => Value::Text(text),
            // Without the `.0`, so that a 4 reads alike whether or not its column held floats in between.
            (float @ (Value::Float(_) | Value::Float32(_)), Type::Text) => {
                Value::text(Digits::of(&float).map_or_else(|| float.to_text(), |digits| digits.to_string()))
            }
            (value, Type::Text) => Value::text(value.to_text()),
            (Value::Text(text), Type::Json) => json::is_document(&text).then_some(Value::Json(text))?,
            (value, Type::Json) => Value::Json(value.to_json().into()),
            (Value::Text(text), _) => parse(&text, ty)?.coerce(ty)?,
            (Value::List(items), Type::List(item)) => {
                Value::List(items.into_iter().map(|value| value.coerce(item)).collect::<Option<_>>()?)
            }
            (Value::Struct(members), Type::Struct(fields)) => {
                let mut placed: Vec<_> = fields.iter().map(|(name, _)| (name.clone().into(), Value::Null)).collect();
                for (name, value) in members {
                    let index = fields.iter().position(|(own, _)| own.eq_ignore_ascii_case(&name))?;
                    placed[index].1 = value.coerce(&fields[index].1)?;
                }
                Value::Struct(placed)
            }
            (Value::Map(entries), Type::Map(keys, values)) => {
                let entry = |(k, v): (Value<'a>, Value<'a>)| Some((k.coerce(keys)?, v.coerce(values)?));
                let entries: Vec<_> = entries.into_iter().map(entry).collect::<Option<_>>()?;
                let distinct: hashbrown::HashSet<_> = entries.iter().map(|(key, _)| key.to_json()).collect();
                (distinct.len() == entries.len() && !distinct.contains("null")).then_some(Value::Map(entries))?
            }
            (value, _) => value.into_temporal(ty)?,
        })
    }

    fn into_number(self, ty: &Type) -> Option<Value<'a>> {
        let unbounded = match &self {
            Value::Float32(n) => Some(f64::from(*n)).filter(|n| !n.is_finite()),
            Value::Float(n) => Some(*n).filter(|n| !n.is_finite()),
            Value::Text(text) | Value::Number(text) => number::non_finite(text),
            _ => None,
        };
        if let Some(float) = unbounded {
            return match ty {
                Type::Float32 => Some(Value::Float32(float as f32)),
                Type::Float64 => Some(Value::Float(float)),
                Type::Numeric => number::non_finite_text(float).map(|text| Value::Number(text.into())),
                _ => None,
            };
        }
        Some(match (&self, ty) {
            (Value::Float32(_), Type::Float32) | (Value::Float(_), Type::Float64) => self,
            (Value::Float32(n), Type::Float64) => Value::Float((*n).into()),
            (Value::Int(n), Type::Float64) if n.unsigned_abs() <= MAX_SAFE_INTEGER => Value::Float(*n as f64),
            (Value::Float(n), Type::Float32) if f64::from(*n as f32) == *n => Value::Float32(*n as f32),
            (_, Type::Float64) => Value::Float(Digits::of(&self)?.to_float()?),
            (_, Type::Float32) => {
                let digits = Digits::of(&self)?;
                let narrow = Value::Float32(digits.to_string().parse().ok()?);
                (Digits::of(&narrow)? == digits).then_some(narrow)?
            }
            (Value::Text(text), Type::Numeric) => Value::Number(Digits::parse(text)?.to_string().into()),
            (_, Type::Numeric) => Value::Number(Digits::of(&self)?.to_string().into()),
            (_, Type::Decimal(precision, scale)) => {
                let limit = POWERS_OF_TEN[usize::from(*precision)];
                Value::Decimal(self.unscaled(*scale).filter(|n| -limit < *n && *n < limit)?, *scale)
            }
            (_, Type::Int16) => Value::Int(i16::try_from(self.unscaled(0)?).ok()?.into()),
            (_, Type::Int32) => Value::Int(i32::try_from(self.unscaled(0)?).ok()?.into()),
            _ => Value::Int(self.unscaled(0)?.try_into().ok()?),
        })
    }

    fn unscaled(&self, scale: u8) -> Option<i128> {
        let (n, own) = match self {
            Value::Int(n) => (i128::from(*n), 0),
            Value::Decimal(n, own) if *own <= scale => (*n, *own),
            _ => return Digits::of(self)?.unscaled(scale),
        };
        n.checked_mul(POWERS_OF_TEN[usize::from(scale - own)])
    }

    fn into_temporal(self, ty: &Type) -> Option<Value<'a>> {
        let moment = match self {
            Value::Date(days) => Moment::of_date(days)?,
            Value::Timestamp(moment) | Value::Instant(moment) => moment,
            Value::Time(nanos) => return Value::Interval(Interval { nanos, ..Interval::default() }).into_temporal(ty),
            Value::Interval(Interval { months, days, nanos }) => {
                let is_clock = months == 0 && days == 0 && (0..=NANOS_PER_DAY).contains(&nanos);
                return match ty {
                    Type::TimeNs if is_clock => Some(Value::Time(nanos)),
                    Type::Time if is_clock && nanos % 1000 == 0 => Some(Value::Time(nanos)),
                    Type::Interval if nanos % 1000 == 0 => Some(self),
                    _ => None,
                };
            }
            _ => return None,
        };
        match ty {
            Type::Date => moment.to_date().map(Value::Date),
            Type::Timestamp => moment.to_micros().and(Some(Value::Timestamp(moment))),
            Type::TimestampNs => moment.to_nanos().and(Some(Value::Timestamp(moment))),
            Type::TimestampTz => moment.to_micros().and(Some(Value::Instant(moment))),
            _ => None,
        }
    }

    /// The inverse of [`Value::to_json`].
    pub fn from_json(text: &'a str, ty: &Type) -> Option<Value<'a>> {
        revive(json::parse(text.as_bytes()).ok()?, ty)?.coerce(ty)
    }
}

fn parse(text: &str, ty: &Type) -> Option<Value<'static>> {
    Some(match ty {
        Type::Uuid => Value::Uuid(uuid::Uuid::try_parse(text).ok()?.into_bytes()),
        Type::Date => Value::Date(temporal::parse_days(text)?.try_into().ok()?),
        Type::Time | Type::TimeNs => Value::Time(temporal::parse_clock(text)?),
        Type::Timestamp | Type::TimestampNs | Type::TimestampTz => Value::Timestamp(temporal::parse_moment(text)?),
        Type::Interval => Value::Interval(temporal::parse_interval(text)?),
        _ => return None,
    })
}

/// Undoes what JSON has no form for: bytes, maps and the width of floats.
fn revive<'a>(value: Value<'a>, ty: &Type) -> Option<Value<'a>> {
    Some(match (value, ty) {
        (Value::Text(hex), Type::Bytes) => Value::Bytes(crate::unhex(&hex)?.into()),
        (Value::Number(text), Type::Float32) => Value::Float32(text.parse().ok()?),
        (Value::Number(text), Type::Float64) => Value::Float(text.parse().ok()?),
        (Value::List(items), Type::List(item)) => {
            Value::List(items.into_iter().map(|value| revive(value, item)).collect::<Option<_>>()?)
        }
        (Value::Struct(members), Type::Struct(fields)) => {
            let member = |(name, value): (std::borrow::Cow<'a, str>, _)| {
                let (_, ty) = fields.iter().find(|(own, _)| *own == name)?;
                Some((name, revive(value, ty)?))
            };
            Value::Struct(members.into_iter().map(member).collect::<Option<_>>()?)
        }
        (Value::Struct(members), Type::Map(keys, values)) => {
            let entry = |(key, value): (std::borrow::Cow<'a, str>, _)| {
                let is_bare = keys.is_number() || keys.is_nested() || **keys == Type::Bool;
                let bare = is_bare.then(|| Value::from_json(&key, keys).map(Value::into_owned)).flatten();
                Some((bare.or_else(|| revive(Value::Text(key), keys))?, revive(value, values)?))
            };
            Value::Map(members.into_iter().map(entry).collect::<Option<_>>()?)
        }
        (value, _) => value,
    })
}
