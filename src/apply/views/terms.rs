//! Expressions whose columns are known: what they read, of what type they are, and their SQL.
//!
//! A known column stands in an expression as one identifier that holds its whole SQL, such as `_cdc_t0."amount"`. Two
//! ways to write one expression then have the same text, which is how a select list is matched with its GROUP BY.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use sqlparser::ast::{BinaryOperator, Expr, Ident, UnaryOperator, Value, visit_expressions};

use super::functions::{arguments, arguments_mut, is_old, name_of};
use crate::engine::sqlite_decimal_type;
use crate::value::Type;
use crate::value::number::MAX_PRECISION;

/// What the table at a position of a FROM clause is called.
pub fn alias(position: usize) -> String {
    format!("_cdc_t{position}")
}

pub fn verbatim(sql: String) -> Expr {
    Expr::Identifier(Ident::new(sql))
}

pub fn bare(expr: &Expr) -> &Expr {
    if let Expr::Nested(inner) = expr { bare(inner) } else { expr }
}

#[derive(Clone, Debug, Default)]
pub struct Term {
    pub sql: String,
    /// One bit for each position in the FROM clause that it reads.
    pub reads: u64,
    /// The type of a SQLite column for it. Empty keeps any value as it is.
    pub declared: String,
    pub exact: Option<Exact>,
    /// SQLite may have an index on it.
    pub is_indexable: bool,
}

/// A number that is not a float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exact {
    Integer,
    /// With its scale, if it has one.
    Decimal(Option<u8>),
}

impl Exact {
    pub fn of(ty: &Type) -> Option<Exact> {
        match ty {
            Type::Int16 | Type::Int32 | Type::Int64 => Some(Exact::Integer),
            Type::Decimal(_, scale) => Some(Exact::Decimal(Some(*scale))),
            Type::Numeric => Some(Exact::Decimal(None)),
            _ => None,
        }
    }

    pub fn scale(self) -> Option<u8> {
        if let Exact::Decimal(scale) = self { scale } else { Some(0) }
    }

    fn with(self, other: Exact, combine: fn(u8, u8) -> u8) -> Exact {
        if (self, other) == (Exact::Integer, Exact::Integer) {
            return self;
        }
        let scale = self.scale().zip(other.scale()).map(|(a, b)| combine(a, b));
        Exact::Decimal(scale.filter(|scale| *scale <= MAX_PRECISION))
    }
}

#[derive(Clone, Default)]
pub struct Terms {
    pub is_sqlite: bool,
    /// By the text that stands for each in an expression.
    known: BTreeMap<String, Term>,
}

impl Terms {
    pub fn new(is_sqlite: bool) -> Terms {
        Terms { is_sqlite, known: BTreeMap::new() }
    }

    /// The expression that stands for a column. Inside other expressions it is written as `operand`.
    pub fn admit(&mut self, operand: String, column: Term) -> Expr {
        self.known.insert(operand.clone(), column);
        verbatim(operand)
    }

    pub fn column(&self, expr: &Expr) -> Option<&Term> {
        if let Expr::Identifier(name) = bare(expr) { self.known.get(&name.value) } else { None }
    }

    /// The expression as the engine itself works it out.
    pub fn plain(&self, expr: &Expr) -> Term {
        let mut term = Term { sql: format!("({})", bare(expr)), is_indexable: true, ..Term::default() };
        let _ = visit_expressions(expr, |part| {
            term.reads |= self.column(part).map_or(0, |column| column.reads);
            term.is_indexable &= match part {
                Expr::Function(function) => is_old(function),
                Expr::BinaryOp { op, .. } => !matches!(op, BinaryOperator::Arrow | BinaryOperator::LongArrow),
                Expr::IsDistinctFrom(..) | Expr::IsNotDistinctFrom(..) | Expr::Ceil { .. } | Expr::Floor { .. } => {
                    false
                }
                Expr::Substring { shorthand, .. } => *shorthand,
                _ => true,
            };
            ControlFlow::<()>::Continue(())
        });
        term
    }

    /// The expression as a value to store or add up. SQLite would do its decimal arithmetic in floats.
    pub fn value(&self, expr: &Expr) -> Term {
        if let Some(column) = self.column(expr) {
            return column.clone();
        }
        let mut term = Term { exact: self.exactness(expr), ..self.plain(expr) };
        if let (Some(Exact::Decimal(scale)), true) = (term.exact, self.is_sqlite) {
            let mut exact = bare(expr).clone();
            self.make_exact(&mut exact);
            term.is_indexable &= exact == *bare(expr);
            (term.sql, term.declared) = (format!("({exact})"), sqlite_decimal_type(scale));
        }
        term
    }

    fn exactness(&self, expr: &Expr) -> Option<Exact> {
        let widest = |choices: Vec<&Expr>| {
            choices.into_iter().try_fold(Exact::Integer, |all, one| Some(all.with(self.exactness(one)?, u8::max)))
        };
        match bare(expr) {
            Expr::Identifier(_) => self.column(expr)?.exact,
            Expr::Value(value) => match &value.value {
                Value::Null => Some(Exact::Integer),
                Value::Number(digits, _) if digits.parse::<i64>().is_ok() => Some(Exact::Integer),
                // A longer one is a float to the engines.
                Value::Number(digits, _) if digits.len() <= 16 && !digits.contains(['e', 'E']) => {
                    Some(Exact::Decimal(Some(digits.split_once('.')?.1.len() as u8)))
                }
                _ => None,
            },
            Expr::UnaryOp { op: UnaryOperator::Minus | UnaryOperator::Plus, expr } => self.exactness(expr),
            Expr::BinaryOp { left, op: BinaryOperator::Plus | BinaryOperator::Minus, right } => {
                widest(vec![left, right])
            }
            Expr::BinaryOp { left, op: BinaryOperator::Multiply, right } => {
                Some(self.exactness(left)?.with(self.exactness(right)?, u8::saturating_add))
            }
            Expr::Case { conditions, else_result, .. } => {
                widest(conditions.iter().map(|when| &when.result).chain(else_result.as_deref()).collect())
            }
            // SQLite's cast does not round to the scale.
            Expr::Cast { data_type, .. } => {
                match Exact::of(&crate::config::SqlType::parse(&data_type.to_string())?.ty)? {
                    Exact::Integer => Some(Exact::Integer),
                    Exact::Decimal(_) => Some(Exact::Decimal(None)),
                }
            }
            Expr::Function(function) => match (name_of(function).as_str(), &arguments(function)[..]) {
                ("coalesce" | "ifnull" | "nullif" | "abs", all) => widest(all.to_vec()),
                ("if" | "iif", [_, yes, no]) => widest(vec![yes, no]),
                ("round", [number, digits]) if self.exactness(number)? != Exact::Integer => {
                    let digits = digits.to_string().parse::<u8>().ok()?;
                    Some(Exact::Decimal(self.exactness(number)?.scale().map(|scale| scale.min(digits))))
                }
                _ => None,
            },
            _ => None,
        }
    }

    fn make_exact(&self, expr: &mut Expr) {
        if let Some(column) = self.column(expr) {
            return *expr = verbatim(column.sql.clone());
        }
        let call = |operation: &str, left: &Expr, right: &Expr| {
            let mut operands = [left.clone(), right.clone()];
            operands.iter_mut().for_each(|operand| self.make_exact(operand));
            verbatim(format!("_cdc_exact('{operation}', {}, {})", operands[0], operands[1]))
        };
        let zero = verbatim("0".to_owned());
        match expr {
            Expr::Nested(inner) => self.make_exact(inner),
            Expr::UnaryOp { op, expr: operand } => *expr = call(&op.to_string(), &zero, operand),
            Expr::BinaryOp { left, op, right } => *expr = call(&op.to_string(), left, right),
            Expr::Case { conditions, else_result, .. } => {
                let results = conditions.iter_mut().map(|when| &mut when.result).chain(else_result.as_deref_mut());
                results.for_each(|result| self.make_exact(result));
            }
            Expr::Function(function) => match name_of(function).as_str() {
                "abs" if let [number] = arguments(function)[..] => *expr = call("abs", number, &zero),
                name => {
                    let conditions = usize::from(matches!(name, "if" | "iif"));
                    arguments_mut(function).into_iter().skip(conditions).for_each(|one| self.make_exact(one));
                }
            },
            _ => {}
        }
    }
}
