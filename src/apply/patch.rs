//! MongoDB updates that come as a description of the change, with no document.

use anyhow::Result;
use arrow::array::{AsArray, StringArray};
use hashbrown::HashMap;

use super::keyed::Events;
use super::landing::Landing;
use super::unchanged::{Donor, StoredRows, row_before};
use crate::change::{op, position_of};
use crate::engine::Table;
use crate::value::Value;
use crate::{fault, json, limits};

/// MongoDB refuses to pad an array by more than this.
const MAX_PADDING: usize = 1_500_000;

/// Puts the whole document in the place of each description. One for a document that is not there deletes nothing.
pub fn resolve(landing: &mut Landing, table: &Table, events: &mut Events) -> Result<()> {
    let patches: Vec<u32> = memchr::memchr_iter(op::PATCH, &events.ops).map(|event| event as u32).collect();
    let Some(first) = patches.first() else { return Ok(()) };
    let refuse = |events: &Events, event: u32| {
        let (batch, row) = events.at(event);
        let error = fault!(Input, "an update to {:?} cannot be made to its stored document", table.name; "set capture.mode=change_streams_update_full");
        error.context(batch.place(row).to_string())
    };
    let column =
        position_of(&table.columns, "document").filter(|at| events.column(*at)[0].as_string_opt::<i32>().is_some());
    let column = column.ok_or_else(|| refuse(events, *first))?;
    let donors: Vec<_> = patches.iter().map(|event| row_before(landing, events, *event)).collect();
    let stored = StoredRows::fetch(landing, table, events, donors.into_iter())?;
    let mut patched: HashMap<u32, String> = HashMap::new();
    for event in patches {
        let sent = |event: u32| {
            let (batch, row) = events.at(event);
            batch.columns[column].values.as_string::<i32>().value(row)
        };
        let document = match row_before(landing, events, event) {
            Donor::Event(earlier) => Some(patched.get(&earlier).map_or(sent(earlier), String::as_str)),
            Donor::Stored(event) => {
                stored.row_of.get(&event).map(|row| stored.columns[column].as_string::<i32>().value(*row))
            }
            _ => None,
        };
        match document.map(|document| apply(document, sent(event))) {
            Some(document) => drop(patched.insert(event, document.ok_or_else(|| refuse(events, event))?)),
            None => {
                events.ops[event as usize] = op::DELETE;
                landing.summary.unavailable += 1;
            }
        }
    }
    for index in 0..events.batches.len() {
        let own = events.batches[index].columns[column].values.as_string::<i32>().iter().enumerate();
        let whole: StringArray =
            own.map(|(row, sent)| patched.get(&events.number((index, row))).map(String::as_str).or(sent)).collect();
        events.batches[index].columns[column].values = std::sync::Arc::new(whole);
    }
    Ok(())
}

fn apply(document: &str, description: &str) -> Option<String> {
    let (mut document, description) =
        (json::parse_extended(document.as_bytes()).ok()?, json::parse(description.as_bytes()).ok()?);
    for array in description.member("truncatedArrays").items() {
        let size = array.member("size").as_int().or(array.member("newSize").as_int())?;
        if let Some(Value::List(items)) = find(&mut document, array.member("field").as_str()?, false) {
            items.truncate(size.try_into().ok()?);
        }
    }
    for path in description.member("removedFields").items() {
        let path = path.as_str()?;
        let (parent, name) = path.rsplit_once('.').map_or((None, path), |(parent, name)| (Some(parent), name));
        let parent = match parent {
            Some(parent) => find(&mut document, parent, false),
            None => Some(&mut document),
        };
        if let Some(Value::Struct(members)) = parent {
            members.retain(|(own, _)| own != name);
        }
    }
    let updated = description.member("updatedFields").as_str().unwrap_or("{}");
    let Value::Struct(updated) = json::parse_extended(updated.as_bytes()).ok()? else { return None };
    for (path, value) in updated {
        // A redelivered update may name a place that later ones have done away with, and will again.
        if let Some(place) = find(&mut document, &path, true) {
            *place = value;
        }
    }
    Some(document.to_json())
}

/// The value at a dotted path, which is made if `making`.
fn find<'v, 'a>(document: &'v mut Value<'a>, path: &str, making: bool) -> Option<&'v mut Value<'a>> {
    (path.split('.').count() < limits::NESTING).then_some(())?;
    path.split('.').try_fold(document, |here, step| {
        if making && here.is_null() {
            *here = Value::Struct(Vec::new());
        }
        match here {
            Value::Struct(members) => {
                if making && !members.iter().any(|(name, _)| name == step) {
                    members.push((step.to_owned().into(), Value::Null));
                }
                members.iter_mut().find(|(name, _)| name == step).map(|(_, value)| value)
            }
            Value::List(items) => {
                let index: usize = step.parse().ok()?;
                if making && (items.len()..items.len() + MAX_PADDING).contains(&index) {
                    items.resize(index + 1, Value::Null);
                }
                items.get_mut(index)
            }
            _ => None,
        }
    })
}
