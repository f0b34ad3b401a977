//! The names that people give types: SQL's, in its common dialects, and Arrow's.

use crate::value::Type;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqlType {
    pub ty: Type,
    /// The fraction digits of a time or a timestamp, which say in what unit Debezium sends it.
    pub digits: u8,
}

/// What the SQL standard and PostgreSQL give a time with no precision.
const DEFAULT_DIGITS: u8 = 6;
const NO_SCALE: u8 = u8::MAX;

impl SqlType {
    pub fn parse(text: &str) -> Option<SqlType> {
        Self::parse_within(text, 0)
    }

    /// The type as it would be declared with no precision of its own.
    pub fn of(ty: &Type) -> SqlType {
        let digits = match ty {
            Type::List(item) => Self::of(item).digits,
            Type::Decimal(_, scale) => *scale,
            Type::Numeric => NO_SCALE,
            Type::TimeNs | Type::TimestampNs => 9,
            _ => DEFAULT_DIGITS,
        };
        SqlType { ty: ty.clone(), digits }
    }

    fn parse_within(text: &str, depth: usize) -> Option<SqlType> {
        let inner = |text: &str| (depth < crate::limits::NESTING).then(|| Self::parse_within(text, depth + 1))?;
        let list = |item: &str| inner(item).map(|item| SqlType { ty: Type::List(Box::new(item.ty)), ..item });
        // A member has no place to keep a precision of its own.
        let member =
            |text: &str| inner(text).filter(|ty| *ty == Self::of(&ty.ty) || ty.ty == Type::Text).map(|ty| ty.ty);
        let text = text.trim();
        let lower = text.to_ascii_lowercase();
        if let Some(item) = lower.strip_suffix(" array").or_else(|| Some(lower.strip_suffix(']')?.rsplit_once('[')?.0))
        {
            return list(&text[..item.len()]);
        }
        let (name, arguments, rest) = match (lower.find(['(', '<']), lower.rfind([')', '>'])) {
            (Some(open), Some(close)) if open < close => {
                (&lower[..open], split(&text[open + 1..close]), &lower[close + 1..])
            }
            _ => (lower.as_str(), Vec::new(), ""),
        };
        let words: Vec<&str> = name.split_whitespace().chain(rest.split_whitespace()).collect();
        let has = |word| words.contains(&word);
        let number = |index: usize| arguments.get(index).and_then(|argument| argument.parse::<i64>().ok());
        let unit_digits = |unit: &&str| {
            ["second", "millisecond", "microsecond", "nanosecond"]
                .iter()
                .position(|known| unit.eq_ignore_ascii_case(known))
        };
        let given = number(0).or(arguments.first().and_then(unit_digits).map(|index| index as i64 * 3));
        let mut digits = given.map_or(DEFAULT_DIGITS, |digits| digits.clamp(0, 9) as u8);
        let zoned = has("with") || arguments.get(1).is_some_and(|zone| !zone.eq_ignore_ascii_case("none"));
        let unsigned = has("unsigned");

        let ty = match *words.first()? {
            "array" | "list" | "largelist" => return list(arguments.first()?),
            "map" => Type::Map(Box::new(member(arguments.first()?)?), Box::new(member(arguments.get(1)?)?)),
            "struct" | "row" if !arguments.is_empty() => {
                let named = |text: &&str| {
                    let (name, ty) = text.split_once([' ', ':'])?;
                    Some((name.trim_matches('"').to_owned(), member(ty)?))
                };
                Type::Struct(arguments.iter().map(named).collect::<Option<_>>()?)
            }
            "bool" | "boolean" => Type::Bool,
            "bit" if number(0).unwrap_or(1) == 1 && !has("varying") => Type::Bool,
            "tinyint" | "utinyint" | "uint8" => Type::Int16,
            "smallint" | "int2" | "int16" | "smallserial" if !unsigned => Type::Int16,
            "smallint" | "int2" | "usmallint" | "uint16" | "mediumint" | "year" => Type::Int32,
            "int" | "integer" | "int4" | "int32" | "serial" if !unsigned => Type::Int32,
            "int" | "integer" | "int4" | "uinteger" | "uint32" | "oid" => Type::Int64,
            "bigint" | "int8" | "int64" | "bigserial" if !unsigned => Type::Int64,
            "bigint" | "int8" | "ubigint" | "uint64" => Type::Decimal(20, 0),
            "hugeint" => Type::Decimal(38, 0),
            "real" | "float4" | "float32" | "binary_float" => Type::Float32,
            "float" | "float8" | "float64" | "double" | "binary_double" => Type::Float64,
            "money" => Type::Decimal(19, 2),
            "decimal" | "numeric" | "dec" | "number" | "decimal128" | "decimal256" => match number(0) {
                Some(precision @ 1..) => return Some(Self::decimal(precision, number(1).unwrap_or(0))),
                _ => return Some(SqlType { ty: Type::Numeric, digits: NO_SCALE }),
            },
            "text" | "varchar" | "char" | "character" | "nchar" | "nvarchar" | "varchar2" | "nvarchar2" | "string"
            | "utf8" | "largeutf8" | "utf8view" | "tinytext" | "mediumtext" | "longtext" | "clob" | "nclob"
            | "ntext" | "citext" | "enum" | "set" | "xml" | "inet" | "cidr" | "macaddr" | "timetz" | "bpchar" => {
                Type::Text
            }
            "json" | "jsonb" | "variant" | "hstore" => Type::Json,
            "uuid" | "uniqueidentifier" => Type::Uuid,
            "blob" | "bytea" | "binary" | "varbinary" | "bytes" | "largebinary" | "tinyblob" | "mediumblob"
            | "longblob" | "raw" => Type::Bytes,
            "date" | "date32" | "date64" => Type::Date,
            "interval" => Type::Interval,
            "time" if zoned => Type::Text,
            "time_ns" | "timestamp_ns" => return inner(&format!("{}(9)", words[0].trim_end_matches("_ns"))),
            "time" | "time32" | "time64" => {
                if digits > 6 {
                    Type::TimeNs
                } else {
                    Type::Time
                }
            }
            "timestamptz" | "datetimeoffset" => Type::TimestampTz,
            "timestamp" if zoned => Type::TimestampTz,
            name @ ("timestamp" | "datetime" | "datetime2" | "smalldatetime") => {
                match (name, given) {
                    ("datetime" | "smalldatetime", None) => digits = 0,
                    ("datetime2", None) => digits = 7,
                    _ => {}
                }
                if digits > 6 { Type::TimestampNs } else { Type::Timestamp }
            }
            _ => return None,
        };
        let digits = if let Type::Decimal(_, scale) = ty { scale } else { digits };
        Some(SqlType { ty, digits })
    }

    /// For a decimal, `digits` is the scale, which a type past 38 digits no longer tells.
    fn decimal(precision: i64, scale: i64) -> SqlType {
        SqlType {
            ty: Type::decimal(precision.saturating_sub(scale), scale),
            digits: scale.try_into().unwrap_or(NO_SCALE),
        }
    }

    /// The scale at which Debezium sends a decimal of this type, if the declaration says.
    pub fn scale(&self) -> Option<u8> {
        Some(self.digits).filter(|scale| *scale != NO_SCALE)
    }
}

/// The parts between the commas that no bracket encloses.
fn split(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |c: char| {
        depth += i32::from("(<".contains(c)) - i32::from(")>".contains(c));
        c == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_sql_and_arrow_are_known() {
        for (text, want, digits) in [
            ("TIMESTAMP(3) WITHOUT TIME ZONE", "TIMESTAMP", 3),
            ("Timestamp(Microsecond, UTC)", "TIMESTAMP WITH TIME ZONE", 6),
            ("datetime2", "TIMESTAMP_NS", 7),
            ("numeric(12, 2)[]", "DECIMAL(12,2)[]", 2),
            ("DECIMAL(65,30)", "NUMERIC", 30),
            ("Map<Utf8, List<Int64>>", "MAP(VARCHAR, BIGINT[])", 6),
            ("BIGINT UNSIGNED", "DECIMAL(20,0)", 0),
            ("int8", "BIGINT", 6),
        ] {
            let parsed = SqlType::parse(text).unwrap();
            assert_eq!((parsed.ty.to_string().as_str(), parsed.digits), (want, digits), "{text}");
        }
        assert_eq!(SqlType::parse("intger"), None);
    }
}
