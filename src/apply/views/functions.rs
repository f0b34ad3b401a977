//! Which expressions give the same value whenever they are given the same row. Only those can be stored.

use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Query, Visit, Visitor,
};

/// The functions that every SQLite since 3.9 has, so that an index on them leaves the file open to old clients.
const OLD: &str = "\
    abs coalesce date datetime hex ifnull instr julianday length lower ltrim nullif replace round rtrim strftime \
    substr time trim upper";

/// The other functions of either engine that depend on their arguments alone.
const PURE: &str = "\
    acos array_contains array_length array_to_string ascii asin atan atan2 base64 bit_length cardinality cbrt ceil \
    ceiling char char_length character_length chr concat concat_ws contains cos cot date_add date_diff date_part \
    date_sub date_trunc datediff datepart datetrunc day dayname dayofmonth dayofweek dayofyear degrees ends_with \
    epoch epoch_ms epoch_ns epoch_us exp floor format from_base64 gcd glob greatest hour if iif isfinite isinf isnan \
    isodow isoyear json json_array json_array_length json_extract json_extract_string json_keys json_object \
    json_quote json_type json_valid json_value last_day lcase lcm least left len levenshtein like list_contains \
    list_extract list_has list_sort list_value ln log log10 log2 lpad make_date make_time make_timestamp map_extract \
    map_keys map_values md5 microsecond millisecond minute mod month monthname octet_length pi position pow power \
    prefix printf quarter quote radians regexp_extract regexp_full_match regexp_matches regexp_replace repeat reverse \
    right round_even rpad second sha1 sha256 sign sin split_part sqrt starts_with str_split string_split \
    strip_accents strlen strpos strptime struct_extract substring suffix tan time_bucket timediff timezone to_base64 \
    to_json to_timestamp translate trunc try_strptime typeof ucase unhex unicode unixepoch week weekday weekofyear \
    year yearweek";

/// SQLite's functions that read the clock when they are given no time, or the time `now`.
const CALENDAR: &str = "date datetime julianday strftime time timediff unixepoch";

/// What SQL calls without parentheses.
const BARE: &str = "current_date current_time current_timestamp localtime localtimestamp";

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known.eq_ignore_ascii_case(name))
}

pub fn name_of(function: &Function) -> String {
    function.name.to_string().to_ascii_lowercase()
}

pub fn is_old(function: &Function) -> bool {
    is_among(OLD, &name_of(function))
}

pub fn arguments(function: &Function) -> Vec<&Expr> {
    let FunctionArguments::List(list) = &function.args else { return Vec::new() };
    let mut all = Vec::new();
    for argument in &list.args {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument {
            all.push(expr);
        }
    }
    all
}

pub fn arguments_mut(function: &mut Function) -> Vec<&mut Expr> {
    let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
    let mut all = Vec::new();
    for argument in &mut list.args {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument {
            all.push(expr);
        }
    }
    all
}

/// The call, if the expression is one of the aggregates that are kept current.
pub fn aggregate(expr: &Expr) -> Option<&Function> {
    let Expr::Function(function) = expr else { return None };
    // With more arguments, MIN and MAX are other functions.
    (is_among("count sum avg min max", &name_of(function)) && arguments(function).len() <= 1).then_some(function)
}

/// Why the value of an expression cannot be stored, if it cannot.
pub fn obstacle(expr: &Expr, is_sqlite: bool) -> Option<String> {
    expr.visit(&mut Inspector { is_sqlite }).break_value()
}

struct Inspector {
    is_sqlite: bool,
}

impl Inspector {
    fn call(&self, expr: &Expr, function: &Function) -> Option<String> {
        let (name, arguments) = (name_of(function), arguments(function));
        let is_ordered = matches!(&function.args, FunctionArguments::List(list) if !list.clauses.is_empty());
        let is_plain = |argument: &FunctionArg| {
            matches!(argument, FunctionArg::Unnamed(FunctionArgExpr::Expr(_) | FunctionArgExpr::Wildcard))
        };
        let is_unusual = matches!(&function.args, FunctionArguments::List(list) if !list.args.iter().all(is_plain));
        let names_the_clock = |argument: &&Expr| {
            let text = argument.to_string().to_ascii_lowercase();
            ["'now'", "'localtime'", "'utc'"].iter().any(|word| text.contains(word))
                || (text.starts_with("'subsec") && arguments.len() == 1)
        };
        let lacks_a_time = arguments.len() <= usize::from(name == "strftime");
        match () {
            () if function.over.is_some() => Some("it has a window function".to_owned()),
            () if is_unusual => Some(format!("it has the call {function}")),
            () if is_ordered || !function.within_group.is_empty() => Some(format!("it orders the input of {name}()")),
            () if self.is_sqlite
                && is_among(CALENDAR, &name)
                && (lacks_a_time || arguments.iter().any(names_the_clock)) =>
            {
                Some(format!("it calls {name}() on the clock or the local time zone"))
            }
            () if name == "now" || is_among(BARE, &name) => Some("it reads the clock, as now() does".to_owned()),
            () if aggregate(expr).is_some() || is_among(OLD, &name) || is_among(PURE, &name) => None,
            () if self.is_sqlite && is_among("min max", &name) => None,
            () => Some(format!("it calls {name}(), which is not known to depend on one row alone")),
        }
    }
}

impl Visitor for Inspector {
    type Break = String;

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<String> {
        ControlFlow::Break("it has a subquery".to_owned())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<String> {
        use Expr::*;
        let obstacle = match expr {
            Function(function) => self.call(expr, function),
            Identifier(name) if name.quote_style.is_none() && is_among(BARE, &name.value) => {
                Some("it reads the clock, as now() does".to_owned())
            }
            CompoundFieldAccess { access_chain, .. } => (access_chain.iter())
                .any(|access| matches!(access, AccessExpr::Dot(_)))
                .then(|| format!("it has the expression {expr}")),
            // A subquery is met next.
            Subquery(_) | Exists { .. } => None,
            Identifier(_) | CompoundIdentifier(_) | Value(_) | TypedString(_) | Interval(_) | Array(_) | Tuple(_) => {
                None
            }
            IsFalse(_) | IsNotFalse(_) | IsTrue(_) | IsNotTrue(_) | IsNull(_) | IsNotNull(_) | Nested(_) => None,
            IsDistinctFrom(..) | IsNotDistinctFrom(..) | In { .. } | Between { .. } | Case { .. } => None,
            BinaryOp { .. } | UnaryOp { .. } | Like { .. } | ILike { .. } | SimilarTo { .. } | Cast { .. } => None,
            AtTimeZone { .. } | Extract { .. } | Ceil { .. } | Floor { .. } | Position { .. } => None,
            Substring { .. } | Trim { .. } => None,
            _ => Some(format!("it has the expression {expr}")),
        };
        obstacle.map_or(ControlFlow::Continue(()), ControlFlow::Break)
    }
}
