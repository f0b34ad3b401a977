//! Which database each view of a Spicepod goes to: the one that has the datasets which it reads.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::plan::{DatabasePlan, DatasetPlan};
use crate::apply::views_in_order;
use crate::config::DeclaredView;
use crate::fault;

pub fn place(views: Vec<DeclaredView>, datasets: &[DatasetPlan], databases: &mut [DatabasePlan]) -> Result<()> {
    let mut homes: BTreeMap<_, _> =
        datasets.iter().map(|dataset| (dataset.name.to_ascii_lowercase(), dataset.database)).collect();
    for (view, reads) in views_in_order(views)? {
        let home = |name: &String| {
            let lacking = || fault!(Input, "{}: there is no dataset or view {name:?}", view.about(); "check its name");
            homes.get(name).copied().ok_or_else(lacking)
        };
        let own: BTreeSet<_> = reads.iter().map(home).collect::<Result<_>>()?;
        if own.len() > 1 {
            return Err(fault!(Input, "{} reads datasets of several databases", view.about(); "keep them in one file"));
        }
        let database = own.first().copied().unwrap_or(0);
        if homes.insert(view.name.to_ascii_lowercase(), database).is_some() {
            return Err(fault!(Input, "{}: the name is taken", view.about(); "give the view another"));
        }
        databases[database].rules.declared.views.push(view);
    }
    Ok(())
}
