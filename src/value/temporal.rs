//! Dates, times and intervals, and their ISO text.
//!
//! The text is read and written here because databases go past what calendar libraries take: the year 294247,
//! `24:00:00`, `-838:59:59` and infinity.

use chrono::{Datelike, NaiveDate};

pub const NANOS_PER_SECOND: i64 = 1_000_000_000;
pub const NANOS_PER_DAY: i64 = 86_400 * NANOS_PER_SECOND;
pub const MICROS_PER_DAY: i64 = 86_400_000_000;

/// The infinite date, as DuckDB stores it. Negated, it is the other one.
pub const INFINITE_DAYS: i32 = i32::MAX;

/// The calendar repeats every 400 years, which brings any year within chrono's range.
const DAYS_PER_CYCLE: i64 = 146_097;
const DAYS_TO_1970: i64 = 719_163;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    Millis,
    Micros,
    Nanos,
}

impl Unit {
    pub fn nanos(self) -> i64 {
        match self {
            Unit::Seconds => NANOS_PER_SECOND,
            Unit::Millis => 1_000_000,
            Unit::Micros => 1_000,
            Unit::Nanos => 1,
        }
    }
}

/// Time since 1970. One count of nanoseconds would end in 2262.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub micros: i64,
    pub nanos: u16,
}

impl Moment {
    pub const INFINITY: Moment = Moment { micros: i64::MAX, nanos: 0 };
    pub const MINUS_INFINITY: Moment = Moment { micros: -i64::MAX, nanos: 0 };

    /// The ends of the 64-bit range are infinite in every unit.
    #[inline]
    pub fn new(count: i64, unit: Unit) -> Option<Moment> {
        Some(match (count, unit) {
            (i64::MAX, _) => Moment::INFINITY,
            _ if count <= -i64::MAX => Moment::MINUS_INFINITY,
            (_, Unit::Nanos) => Moment { micros: count.div_euclid(1000), nanos: count.rem_euclid(1000) as u16 },
            _ => Moment { micros: count.checked_mul(unit.nanos() / 1000)?, nanos: 0 },
        })
    }

    pub fn at(days: i64, nanos: i64) -> Option<Moment> {
        let micros = i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(nanos.div_euclid(1000));
        Some(Moment { micros: micros.try_into().ok()?, nanos: nanos.rem_euclid(1000) as u16 })
    }

    pub fn is_infinite(self) -> bool {
        self.micros.unsigned_abs() == i64::MAX as u64
    }

    /// As DuckDB's TIMESTAMP holds it, if it does.
    #[inline]
    pub fn to_micros(self) -> Option<i64> {
        const FIRST: i64 = -9_223_372_022_400_000_000;
        (self.nanos == 0 && (self.micros >= FIRST || self.is_infinite())).then_some(self.micros)
    }

    /// As DuckDB's TIMESTAMP_NS holds it, if it does.
    pub fn to_nanos(self) -> Option<i64> {
        const FIRST: i64 = -9_223_286_400_000_000_000;
        if self.is_infinite() {
            return Some(self.micros);
        }
        self.micros.checked_mul(1000)?.checked_add(self.nanos.into()).filter(|n| (FIRST..i64::MAX).contains(n))
    }

    pub fn of_date(days: i32) -> Option<Moment> {
        match days {
            INFINITE_DAYS => Some(Moment::INFINITY),
            _ if days == -INFINITE_DAYS => Some(Moment::MINUS_INFINITY),
            _ => Moment::at(days.into(), 0),
        }
    }

    /// The date, if this is its very start.
    pub fn to_date(self) -> Option<i32> {
        if self.is_infinite() {
            return Some(INFINITE_DAYS * self.micros.signum() as i32);
        }
        (self.nanos == 0 && self.micros % MICROS_PER_DAY == 0).then_some((self.micros / MICROS_PER_DAY) as i32)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub nanos: i64,
}

impl Interval {
    /// Whole days are split off only where the nanoseconds would not fit.
    pub fn of_nanos(nanos: i128) -> Option<Interval> {
        let day = i128::from(NANOS_PER_DAY);
        Some(match i64::try_from(nanos) {
            Ok(nanos) => Interval { nanos, ..Interval::default() },
            Err(_) => Interval { months: 0, days: (nanos / day).try_into().ok()?, nanos: (nanos % day) as i64 },
        })
    }
}

pub fn days_of(year: i64, month: u32, day: u32) -> Option<i64> {
    let date = NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month, day)?;
    year.div_euclid(400).checked_mul(DAYS_PER_CYCLE)?.checked_add(i64::from(date.num_days_from_ce()) - DAYS_TO_1970)
}

fn write_padded(out: &mut Vec<u8>, n: u64, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(n);
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits.as_bytes());
}

fn write_two(out: &mut Vec<u8>, separator: u8, n: u32) {
    out.extend_from_slice(&[separator, b'0' + (n / 10) as u8, b'0' + (n % 10) as u8]);
}

fn write_infinity(out: &mut Vec<u8>, negative: bool) {
    out.extend_from_slice(if negative { b"-infinity" } else { b"infinity" });
}

pub fn write_date(out: &mut Vec<u8>, days: i32) {
    if days.unsigned_abs() >= INFINITE_DAYS as u32 {
        return write_infinity(out, days < 0);
    }
    let days = i64::from(days) + DAYS_TO_1970;
    let date = NaiveDate::from_num_days_from_ce_opt(days.rem_euclid(DAYS_PER_CYCLE) as i32).expect("within 400 years");
    let year = i64::from(date.year()) + days.div_euclid(DAYS_PER_CYCLE) * 400;
    match year {
        ..0 => out.push(b'-'),
        10_000.. => out.push(b'+'),
        _ => {}
    }
    write_padded(out, year.unsigned_abs(), 4);
    write_two(out, b'-', date.month());
    write_two(out, b'-', date.day());
}

fn write_fraction(out: &mut Vec<u8>, nanos: u64) {
    if nanos > 0 {
        out.push(b'.');
        write_padded(out, nanos, 9);
        while out.last() == Some(&b'0') {
            out.pop();
        }
    }
}

pub fn write_clock(out: &mut Vec<u8>, nanos: i64) {
    if nanos < 0 {
        out.push(b'-');
    }
    let seconds = nanos.unsigned_abs() / NANOS_PER_SECOND as u64;
    write_padded(out, seconds / 3600, 2);
    write_two(out, b':', (seconds / 60 % 60) as u32);
    write_two(out, b':', (seconds % 60) as u32);
    write_fraction(out, nanos.unsigned_abs() % NANOS_PER_SECOND as u64);
}

pub fn write_moment(out: &mut Vec<u8>, moment: Moment, separator: u8, zone: &str) {
    if moment.is_infinite() {
        return write_infinity(out, moment.micros < 0);
    }
    write_date(out, moment.micros.div_euclid(MICROS_PER_DAY) as i32);
    out.push(separator);
    write_clock(out, moment.micros.rem_euclid(MICROS_PER_DAY) * 1000 + i64::from(moment.nanos));
    out.extend_from_slice(zone.as_bytes());
}

/// A clock time where there are no months or days, so that a TIME reads the same after its column has widened.
pub fn write_interval(out: &mut Vec<u8>, interval: Interval) {
    let Interval { months, days, nanos } = interval;
    if months == 0 && days == 0 {
        return write_clock(out, nanos);
    }
    let part = |out: &mut Vec<u8>, n: i64, letter: u8| {
        if n != 0 {
            out.extend_from_slice(itoa::Buffer::new().format(n).as_bytes());
            out.push(letter);
        }
    };
    out.push(b'P');
    part(out, (months / 12).into(), b'Y');
    part(out, (months % 12).into(), b'M');
    part(out, days.into(), b'D');
    if nanos != 0 {
        let minute = 60 * NANOS_PER_SECOND;
        out.push(b'T');
        part(out, nanos / minute / 60, b'H');
        part(out, nanos / minute % 60, b'M');
        let rest = (nanos % minute).unsigned_abs();
        if rest != 0 {
            out.extend_from_slice(if nanos < 0 { b"-" } else { b"" });
            write_padded(out, rest / NANOS_PER_SECOND as u64, 1);
            write_fraction(out, rest % NANOS_PER_SECOND as u64);
            out.push(b'S');
        }
    }
}

/// What is left of the text being parsed.
struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    fn eat(&mut self, byte: u8) -> bool {
        self.0.strip_prefix(&[byte]).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        self.eat(byte).then_some(())
    }

    fn sign(&mut self) -> i64 {
        if !self.eat(b'+') && self.eat(b'-') { -1 } else { 1 }
    }

    fn digits(&mut self, least: usize, most: usize) -> Option<i64> {
        let count = self.0.iter().take(most).take_while(|b| b.is_ascii_digit()).count();
        let (digits, rest) = self.0.split_at(count);
        self.0 = rest;
        (count >= least).then(|| digits.iter().fold(0, |n, digit| n * 10 + i64::from(digit - b'0')))
    }

    fn fraction_nanos(&mut self) -> Option<i64> {
        if !self.eat(b'.') {
            return Some(0);
        }
        let before = self.0.len();
        let fraction = self.digits(1, 9)?;
        Some(fraction * 10_i64.pow((9 - (before - self.0.len())) as u32))
    }

    fn date(&mut self) -> Option<i64> {
        let year = self.sign() * self.digits(4, 10)?;
        let month = self.expect(b'-').and_then(|()| self.digits(2, 2))?;
        let day = self.expect(b'-').and_then(|()| self.digits(2, 2))?;
        days_of(year, month as u32, day as u32)
    }

    fn clock(&mut self, hour_digits: usize) -> Option<i64> {
        let hours = self.digits(2, hour_digits)?;
        let minutes = self.expect(b':').and_then(|()| self.digits(2, 2))?;
        let seconds = if self.eat(b':') { self.digits(2, 2)? } else { 0 };
        let whole = (hours * 3600 + minutes * 60 + seconds).checked_mul(NANOS_PER_SECOND)?;
        whole.checked_add(self.fraction_nanos()?).filter(|_| minutes < 60 && seconds < 60)
    }

    fn offset_seconds(&mut self) -> Option<i64> {
        if self.0.is_empty() || self.eat(b'Z') {
            return Some(0);
        }
        let sign = matches!(self.0[0], b'+' | b'-').then(|| self.sign())?;
        let mut seconds = self.digits(2, 2)? * 3600;
        for unit in [60, 1] {
            if !self.0.is_empty() {
                self.eat(b':');
                seconds += self.digits(2, 2)? * unit;
            }
        }
        Some(sign * seconds)
    }

    /// Debezium ends zoneless values with a `Z` too.
    fn end<T>(mut self, parsed: T) -> Option<T> {
        self.eat(b'Z');
        self.0.is_empty().then_some(parsed)
    }
}

fn infinity_sign(text: &str) -> Option<i32> {
    match text {
        "infinity" | "+infinity" => Some(1),
        "-infinity" => Some(-1),
        _ => None,
    }
}

/// Days since 1970, which may be past what a column holds.
pub fn parse_days(text: &str) -> Option<i64> {
    let mut rest = Rest(text.as_bytes());
    infinity_sign(text).map(|sign| (sign * INFINITE_DAYS).into()).or_else(|| rest.date().and_then(|d| rest.end(d)))
}

pub fn parse_clock(text: &str) -> Option<i64> {
    let mut rest = Rest(text.as_bytes());
    let nanos = rest.sign() * rest.clock(7)?;
    rest.end(nanos)
}

/// A timestamp, moved to UTC if it names an offset.
pub fn parse_moment(text: &str) -> Option<Moment> {
    if let Some(sign) = infinity_sign(text) {
        return Moment::of_date(sign * INFINITE_DAYS);
    }
    let mut rest = Rest(text.as_bytes());
    let days = rest.date()?;
    let clock = if rest.eat(b'T') || rest.eat(b' ') { rest.clock(2).filter(|n| *n <= NANOS_PER_DAY)? } else { 0 };
    let moment = Moment::at(days, clock - rest.offset_seconds()? * NANOS_PER_SECOND)?;
    rest.end(moment)
}

/// A clock time, or an ISO duration in which each part may carry a sign.
pub fn parse_interval(text: &str) -> Option<Interval> {
    let mut rest = Rest(text.as_bytes());
    if !rest.eat(b'P') {
        return Interval::of_nanos(parse_clock(text)?.into());
    }
    let (mut months, mut days, mut nanos, mut in_time) = (0_i128, 0_i128, 0_i128, false);
    while !rest.0.is_empty() {
        in_time |= rest.eat(b'T');
        let (sign, whole, fraction) = (rest.sign(), rest.digits(1, 18)?, rest.fraction_nanos()?);
        let (amount, second) = (i128::from(sign * whole), i128::from(NANOS_PER_SECOND));
        let (letter, tail) = rest.0.split_first()?;
        rest.0 = tail;
        match (in_time, letter, fraction) {
            (false, b'Y', 0) => months += amount * 12,
            (false, b'M', 0) => months += amount,
            (false, b'W', 0) => days += amount * 7,
            (false, b'D', 0) => days += amount,
            (true, b'H', 0) => nanos += amount * 3600 * second,
            (true, b'M', 0) => nanos += amount * 60 * second,
            (true, b'S', _) => nanos += amount * second + i128::from(sign * fraction),
            _ => return None,
        }
    }
    let time = Interval::of_nanos(nanos)?;
    let days = (days + i128::from(time.days)).try_into().ok()?;
    Some(Interval { months: months.try_into().ok()?, days, nanos: time.nanos })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        write(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn timestamps_come_back_from_their_text() {
        for text in ["2024-02-29T13:14:15.000000001", "-4713-11-24T00:00:00", "+294246-12-31T23:59:59.5", "-infinity"] {
            assert_eq!(written(|out| write_moment(out, parse_moment(text).unwrap(), b'T', "")), text);
        }
        assert_eq!(parse_moment("1970-01-01T05:30:00+05:30"), Some(Moment { micros: 0, nanos: 0 }));
        assert_eq!(parse_moment("2023-02-29T00:00:00"), None);
    }

    #[test]
    fn intervals_come_back_from_their_text() {
        for text in ["P1Y2M3DT4H5M6.78S", "P-1DT-0.5S", "-838:59:59", "00:00:00"] {
            assert_eq!(written(|out| write_interval(out, parse_interval(text).unwrap())), text);
        }
    }
}
