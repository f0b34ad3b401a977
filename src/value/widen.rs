//! How types widen. Joining is the same in any order, so a column's type does not depend on how events were batched.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use serde::{Deserialize, Serialize};

use super::number::{self, Digits, MAX_PRECISION, MAX_SAFE_INTEGER};
use super::temporal::{NANOS_PER_DAY, Unit};
use super::{Moment, Type, Value};

/// A type, and what is known of the values in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    #[serde(rename = "type")]
    pub ty: Type,
    /// The values are JSON as it was sent, with no schema to say what they mean.
    #[serde(default)]
    pub inferred: bool,
    /// Some value cannot move to the neighbouring type: an integer that no double holds, a timestamp past the
    /// range of nanoseconds, or text other than `NaN` and `Infinity`.
    #[serde(default)]
    pub rigid: bool,
}

impl Kind {
    pub fn typed(ty: Type) -> Kind {
        Kind { ty, inferred: false, rigid: false }
    }

    pub fn unknown() -> Kind {
        Kind { ty: Type::Null, inferred: true, rigid: false }
    }

    /// The narrowest kind that holds `value`.
    pub fn of(value: &Value, inferred: bool) -> Kind {
        let ty = match value {
            Value::Decimal(..) if inferred => Type::Decimal(MAX_PRECISION, 0),
            _ => natural_type(value),
        };
        let rigid = match value {
            Value::Int(n) => n.unsigned_abs() > MAX_SAFE_INTEGER,
            Value::Text(text) => number::non_finite(text).is_none(),
            Value::Timestamp(moment) => moment.to_nanos().is_none(),
            _ => false,
        };
        Kind { ty, inferred, rigid }
    }

    /// Notes whether `values`, which are of this type, make it rigid.
    pub fn observe(&mut self, values: &dyn Array) {
        self.rigid = self.rigid
            || match self.ty {
                // What lies under a NULL is rarely large, so the quick look settles most columns.
                Type::Int64 => {
                    let (ints, large) =
                        (values.as_primitive::<Int64Type>(), |n: i64| n.unsigned_abs() > MAX_SAFE_INTEGER);
                    ints.values().iter().fold(0, |bits, n| bits | n.unsigned_abs()) > MAX_SAFE_INTEGER
                        && ints.iter().flatten().any(large)
                }
                Type::Text => values.as_string::<i32>().iter().flatten().any(|t| number::non_finite(t).is_none()),
                Type::Timestamp => (values.as_primitive::<TimestampMicrosecondType>().iter().flatten())
                    .any(|micros| Moment::new(micros, Unit::Micros).and_then(Moment::to_nanos).is_none()),
                _ => false,
            };
    }

    /// The narrowest kind that holds both, or `None` where a value would be lost or change its meaning.
    pub fn join(&self, other: &Kind) -> Option<Kind> {
        let ty = match (&self.ty, &other.ty) {
            (Type::Null, _) => return Some(other.clone()),
            (_, Type::Null) => return Some(self.clone()),
            _ if self.inferred == other.inferred => self.join_types(other).or_else(|| other.join_types(self)),
            _ if self.inferred => other.join_inferred(self),
            _ => self.join_inferred(other),
        };
        let inferred = self.inferred && other.inferred;
        let ty = ty.or_else(|| self.falls_back_to_text(other).then_some(Type::Text))?;
        let carries = |kind: &Kind| kind.ty != Type::Text && ty == Type::Text || kind.ty == Type::Date;
        let rigid = self.rigid || other.rigid || carries(self) || carries(other);
        let matters = matches!(ty, Type::Int64 | Type::Text | Type::Timestamp);
        Some(Kind { ty, inferred, rigid: rigid && matters })
    }

    /// Raw JSON mixes with a schema's values only where JSON has that very type. A date's raw form is a number, and a
    /// decimal's is base64.
    fn join_inferred(&self, raw: &Kind) -> Option<Type> {
        match (&self.ty, &raw.ty) {
            (own, theirs) if own == theirs => Some(own.clone()),
            (Type::Json | Type::Uuid, Type::Text) => Some(Type::Text),
            _ => self.join_numbers(raw).or_else(|| raw.join_numbers(self)),
        }
    }

    fn falls_back_to_text(&self, other: &Kind) -> bool {
        use Type::*;
        match (&self.ty, &other.ty) {
            _ if self.inferred || other.inferred => self.inferred && other.inferred,
            (Bytes, _) | (_, Bytes) => false,
            (Text, ty) | (ty, Text) => !ty.is_nested(),
            (Timestamp | Date, TimestampNs) | (TimestampNs, Timestamp | Date) => true,
            (TimeNs, Interval) | (Interval, TimeNs) => true,
            _ => false,
        }
    }

    /// One direction of the join of two kinds of the same origin.
    fn join_types(&self, other: &Kind) -> Option<Type> {
        use Type::*;
        let inner = |a: &Type, b: &Type| {
            let rigid = |ty: &Type| Kind { ty: ty.clone(), inferred: false, rigid: true };
            rigid(a).join(&rigid(b)).map(|kind| kind.ty)
        };
        Some(match (&self.ty, &other.ty) {
            (a, b) if a == b => a.clone(),
            (Bool, Int16 | Int32 | Int64) if !self.inferred => other.ty.clone(),
            (Date, Timestamp) | (Time, TimeNs | Interval) => other.ty.clone(),
            (Timestamp, TimestampNs) if !self.rigid => TimestampNs,
            (List(a), List(b)) => List(Box::new(inner(a, b)?)),
            (Map(a, x), Map(b, y)) => Map(Box::new(inner(a, b)?), Box::new(inner(x, y)?)),
            (Struct(own), Struct(theirs)) => {
                let mut members = own.clone();
                for (name, ty) in theirs {
                    match members.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
                        Some((_, known)) => *known = inner(known, ty)?,
                        None => members.push((name.clone(), ty.clone())),
                    }
                }
                Struct(members)
            }
            _ => return self.join_numbers(other),
        })
    }

    fn join_numbers(&self, other: &Kind) -> Option<Type> {
        use Type::*;
        let only_non_finite = self.ty == Text && self.inferred && !self.rigid;
        if !(self.ty.is_number() || only_non_finite) || !other.ty.is_number() {
            return None;
        }
        let fits_double = |kind: &Kind| !matches!(kind.ty, Decimal(..) | Numeric) && !kind.rigid;
        Some(match (&self.ty, &other.ty) {
            (Int16, Int32 | Int64 | Float32) | (Int32, Int64) => other.ty.clone(),
            (Int32 | Int64 | Float32, Int16) | (Int64, Int32) => self.ty.clone(),
            _ if fits_double(self) && fits_double(other) => Float64,
            (a, b) => match (exact_size(a), exact_size(b)) {
                (Some(a), Some(b)) => Type::decimal(a.0.max(b.0), a.1.max(b.1)),
                _ => Numeric,
            },
        })
    }
}

/// The digits before and after the point that an exact type holds.
fn exact_size(ty: &Type) -> Option<(i64, i64)> {
    match ty {
        Type::Int16 => Some((5, 0)),
        Type::Int32 => Some((10, 0)),
        Type::Int64 => Some((19, 0)),
        Type::Decimal(precision, scale) => Some((i64::from(precision - scale), (*scale).into())),
        _ => None,
    }
}

fn natural_type(value: &Value) -> Type {
    let common = |mut values: &mut dyn Iterator<Item = &Value>| {
        let joined = Iterator::try_fold(&mut values, Kind::default(), |kind, value| kind.join(&Kind::of(value, false)));
        Box::new(joined.map_or(Type::Text, |kind| kind.ty))
    };
    match value {
        Value::Null => Type::Null,
        Value::Bool(_) => Type::Bool,
        Value::Int(_) => Type::Int64,
        Value::Float32(_) => Type::Float32,
        Value::Float(_) => Type::Float64,
        Value::Decimal(_, scale) => Type::decimal(Digits::of(value).map_or(0, |d| d.size().0), (*scale).into()),
        Value::Number(_) => Type::Numeric,
        Value::Json(_) => Type::Json,
        Value::Uuid(_) => Type::Uuid,
        Value::Bytes(_) => Type::Bytes,
        Value::Date(_) => Type::Date,
        Value::Time(nanos @ 0..=NANOS_PER_DAY) => {
            if nanos % 1000 == 0 {
                Type::Time
            } else {
                Type::TimeNs
            }
        }
        Value::Time(nanos) if nanos % 1000 == 0 => Type::Interval,
        Value::Interval(interval) if interval.nanos % 1000 == 0 => Type::Interval,
        Value::Timestamp(moment) if moment.to_micros().is_some() => Type::Timestamp,
        Value::Timestamp(moment) if moment.to_nanos().is_some() => Type::TimestampNs,
        Value::Instant(moment) if moment.to_micros().is_some() => Type::TimestampTz,
        Value::Text(_) | Value::Time(_) | Value::Interval(_) | Value::Timestamp(_) | Value::Instant(_) => Type::Text,
        Value::List(items) => Type::List(common(&mut items.iter())),
        Value::Struct(members) => Type::Struct(members.iter().map(|(k, v)| (k.to_string(), natural_type(v))).collect()),
        Value::Map(entries) => {
            Type::Map(common(&mut entries.iter().map(|entry| &entry.0)), common(&mut entries.iter().map(|e| &e.1)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inferred_types_join_alike_in_any_order() {
        let values = [
            Value::Null,
            Value::Bool(true),
            Value::Int(1),
            Value::Int(i64::MAX),
            Value::Float(0.5),
            Value::Decimal(1 << 100, 0),
            Value::Number("1e999".into()),
            Value::text("NaN"),
            Value::text("a"),
            Value::Json("[]".into()),
        ];
        let kinds = values.map(|value| Kind::of(&value, true));
        for a in &kinds {
            for b in &kinds {
                assert_eq!(a.join(b), b.join(a));
                for c in &kinds {
                    assert_eq!(a.join(b).unwrap().join(c), a.join(&b.join(c).unwrap()), "{a:?} {b:?} {c:?}");
                }
            }
        }
    }
}
