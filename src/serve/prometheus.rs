//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::Duration;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const BUCKET_SECONDS: [f64; 10] = [0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];

#[derive(Clone, Default)]
pub struct Histogram {
    at_most: [u64; BUCKET_SECONDS.len()],
    count: u64,
    seconds: f64,
}

impl Histogram {
    pub fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.at_most.iter_mut().zip(BUCKET_SECONDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        (self.count, self.seconds) = (self.count + 1, self.seconds + seconds);
    }
}

pub type Labels<'a> = [(&'a str, &'a str)];

/// Samples, which may be added in any order. Displaying it gives the page.
#[derive(Default)]
pub struct Page(BTreeMap<String, String>);

impl Page {
    pub fn counter(&mut self, name: &str, help: &str, labels: &Labels, value: impl Display) {
        sample(self.family(name, "counter", help), name, labels, value);
    }

    pub fn gauge(&mut self, name: &str, help: &str, labels: &Labels, value: impl Display) {
        sample(self.family(name, "gauge", help), name, labels, value);
    }

    pub fn histogram(&mut self, name: &str, help: &str, labels: &Labels, histogram: &Histogram) {
        let text = self.family(name, "histogram", help);
        let bounds = BUCKET_SECONDS.iter().map(f64::to_string).zip(histogram.at_most);
        for (bound, count) in bounds.chain([("+Inf".to_owned(), histogram.count)]) {
            sample(text, &format!("{name}_bucket"), &[labels, &[("le", &bound)]].concat(), count);
        }
        sample(text, &format!("{name}_sum"), labels, histogram.seconds);
        sample(text, &format!("{name}_count"), labels, histogram.count);
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) -> &mut String {
        self.0.entry(name.to_owned()).or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"))
    }
}

fn sample(text: &mut String, name: &str, labels: &Labels, value: impl Display) {
    let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let labels: Vec<_> = labels.iter().map(|(label, value)| format!("{label}=\"{}\"", escaped(value))).collect();
    let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
    let _ = writeln!(text, "{name}{labels} {value}");
}

impl Display for Page {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.values().try_for_each(|family| f.write_str(family))
    }
}
