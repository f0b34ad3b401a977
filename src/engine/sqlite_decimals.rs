//! Exact decimal arithmetic for SQLite, whose own is in floats. Only the upkeep of views calls these functions: nothing
//! in the file names them, so other clients do not miss them.

use num_bigint::{BigInt, Sign};
use rusqlite::functions::{Aggregate, Context, FunctionFlags};
use rusqlite::types::{Value as Stored, ValueRef};
use rusqlite::{Connection, Error, Result};

use super::sqlite_values::{stored, type_name};
use crate::value::number::MAX_PRECISION;
use crate::value::{Type, Value};

/// PostgreSQL's `numeric` reaches no further, and lining up `1e999999999` with 1 would take all memory.
const MOST_EXPONENT: u32 = 131_072;

/// The type of a column for the results of these functions.
pub fn sqlite_decimal_type(scale: Option<u8>) -> String {
    type_name(&scale.map_or(Type::Numeric, |scale| Type::Decimal(MAX_PRECISION, scale)))
}

/// `digits × 10^exponent`
#[derive(Default)]
struct Decimal {
    digits: BigInt,
    exponent: i32,
}

impl Decimal {
    fn parse(text: &str) -> Option<Decimal> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
        let digits = [whole, fraction].concat();
        let digits = digits.parse::<i64>().map(BigInt::from).or_else(|_| digits.parse()).ok()?;
        (exponent.unsigned_abs() <= MOST_EXPONENT).then_some(Decimal { digits, exponent })
    }

    /// A stored double is the decimal that it prints as.
    fn argument(call: &Context, index: usize) -> Result<Option<Decimal>> {
        let number = match call.get_raw(index) {
            ValueRef::Null => return Ok(None),
            ValueRef::Integer(n) => Some(Decimal { digits: n.into(), exponent: 0 }),
            ValueRef::Real(n) => Decimal::parse(ryu::Buffer::new().format(n)),
            ValueRef::Text(text) => std::str::from_utf8(text).ok().and_then(Decimal::parse),
            ValueRef::Blob(_) => None,
        };
        number.map(Some).ok_or_else(|| Error::UserFunctionError("a decimal to work with is not a finite number".into()))
    }

    fn add(self, other: Decimal) -> Decimal {
        let (fine, coarse) = if self.exponent <= other.exponent { (self, other) } else { (other, self) };
        let lined_up = match coarse.exponent.abs_diff(fine.exponent) {
            places @ ..=18 => coarse.digits * 10_u64.pow(places),
            places => coarse.digits * BigInt::from(10).pow(places),
        };
        Decimal { digits: fine.digits + lined_up, exponent: fine.exponent }
    }

    fn negated(self) -> Decimal {
        Decimal { digits: -self.digits, ..self }
    }

    fn stored(&self) -> Stored {
        as_stored(&Value::Number(format!("{}e{}", self.digits, self.exponent).into()))
    }
}

fn as_stored(value: &Value) -> Stored {
    match stored(value, &mut Vec::new()) {
        ValueRef::Integer(n) => Stored::Integer(n),
        ValueRef::Real(n) => Stored::Real(n),
        ValueRef::Text(digits) => Stored::Text(String::from_utf8_lossy(digits).into_owned()),
        ValueRef::Null | ValueRef::Blob(_) => Stored::Null,
    }
}

struct Sum;

impl Aggregate<Option<Decimal>, Option<Stored>> for Sum {
    fn init(&self, _: &mut Context) -> Result<Option<Decimal>> {
        Ok(None)
    }

    fn step(&self, call: &mut Context, sum: &mut Option<Decimal>) -> Result<()> {
        if let Some(number) = Decimal::argument(call, 0)? {
            *sum = Some(sum.take().unwrap_or_default().add(number));
        }
        Ok(())
    }

    fn finalize(&self, _: &mut Context, sum: Option<Option<Decimal>>) -> Result<Option<Stored>> {
        Ok(sum.flatten().map(|sum| sum.stored()))
    }
}

/// `_cdc_exact(operation, a, b)`, where `abs` ignores `b`.
fn operate(call: &mut Context) -> Result<Option<Stored>> {
    let (Some(a), Some(b)) = (Decimal::argument(call, 1)?, Decimal::argument(call, 2)?) else { return Ok(None) };
    let result = match call.get_raw(0).as_str()? {
        "+" => a.add(b),
        "-" => a.add(b.negated()),
        "*" => Decimal { digits: a.digits * b.digits, exponent: a.exponent + b.exponent },
        _ if a.digits.sign() == Sign::Minus => a.negated(),
        _ => a,
    };
    Ok(Some(result.stored()))
}

/// `_cdc_plain(a)`: one form for the values that SQLite takes as equal, such as 1 and 1.0.
fn plain(call: &mut Context) -> Result<Stored> {
    Ok(match call.get(0)? {
        Stored::Real(n) if n.fract() == 0.0 && n.abs() < i64::MAX as f64 => Stored::Integer(n as i64),
        other => other,
    })
}

pub fn register(db: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    db.create_aggregate_function("_cdc_sum", 1, flags, Sum)?;
    db.create_scalar_function("_cdc_exact", 3, flags, operate)?;
    db.create_scalar_function("_cdc_plain", 1, flags, plain)
}
