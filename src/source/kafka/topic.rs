//! One topic that is being read: where each partition starts, and how far it has got.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use super::cluster::Cluster;
use super::flatten::flatten;
use super::native::{Description, Fetched, Fetcher};
use super::{Options, Start};
use crate::apply::TopicState;
use crate::change::{Changes, Feed, Progress};
use crate::decode::{Decoder, History, Message, Settings};
use crate::{fault, report};

/// A tombstone says nothing of its table, and is read by the events before it. So reading starts this many offsets
/// early, where the partition still has them.
const REREAD_OFFSETS: i64 = 16;

pub struct Topic {
    name: String,
    decoder: Decoder,
    /// Its starts are those of the partitions that are being fetched.
    pub feed: Arc<Feed>,
    partitions: BTreeMap<i32, Partition>,
}

#[derive(Default)]
struct Partition {
    /// Where the database stands, which is before the first fetch only if lost offsets are skipped.
    start: i64,
    /// Where fetching begins. What is before `next` is decoded, and dropped.
    first: i64,
    next: i64,
    end: i64,
    /// The end that it had when partitions were last added.
    goal: i64,
    /// It was added to a topic that had been read before, and waits for the older partitions.
    is_late: bool,
    /// What has been read since it was last reported.
    news: Option<(u64, u64)>,
}

impl Topic {
    pub fn new(description: &Description, settings: Arc<Settings>) -> Topic {
        let feed = Arc::new(Feed { topic_id: description.id.clone(), ..Feed::default() });
        Topic { name: description.name.clone(), decoder: Decoder::new(settings), feed, partitions: BTreeMap::new() }
    }

    /// Takes in the partitions that it did not have. `start` is for a topic that has never been read.
    pub fn grow(
        &mut self,
        count: usize,
        cluster: &Cluster,
        options: &Options,
        start: &Start,
        stored: Option<&TopicState>,
    ) -> Result<()> {
        let numbers = self.chosen(count, options)?;
        Arc::make_mut(&mut self.feed).partition_count = count;
        let ask = |at| cluster.offsets(&self.name, &numbers, at);
        let (earliest, ends) = (ask(Offset::Beginning)?, ask(Offset::End)?);
        let was_read = stored.is_some() || !self.partitions.is_empty();
        let wanted = match start {
            // A new partition starts at 0, but one that was left out before need not.
            _ if was_read && options.partitions.is_empty() => vec![Some(0); numbers.len()],
            Start::Earliest => earliest.clone(),
            Start::Latest => ends.clone(),
            Start::Time(millis) => ask(Offset::Offset(*millis))?,
            Start::Offsets(offsets) if offsets.len() == numbers.len() => offsets.iter().copied().map(Some).collect(),
            Start::Offsets(offsets) => {
                return Err(fault!(
                    Input, "{} are given for {} of topic {}", report::count(offsets.len() as u64, "starting offset"),
                    report::count(numbers.len() as u64, "partition"), self.name;
                    "give one for each"
                ));
            }
        };
        for (index, number) in numbers.into_iter().enumerate() {
            let (earliest, end) = (earliest[index].unwrap_or(0), ends[index].unwrap_or(0));
            if let Some(known) = self.partitions.get_mut(&number) {
                known.goal = end;
                continue;
            }
            let resumed = stored.and_then(|stored| stored.next.get(&number)).copied();
            if !was_read && *start == Start::Earliest && earliest > 0 {
                report::notice(&format!(
                    "the oldest events of topic {} have been deleted, so the copy lacks rows that only they had",
                    self.name
                ));
            }
            let start = resumed.or(wanted[index]).unwrap_or(end);
            let next = self.first_fetch(number, start, earliest..end, options.skip_lost)?;
            let is_late = was_read && resumed.is_none();
            let first = earliest.max(next - REREAD_OFFSETS);
            self.partitions.insert(number, Partition { start, first, next, end, goal: end, is_late, news: None });
        }
        if self.partitions.values().any(|partition| partition.is_late) {
            report::warning(&format!(
                "topic {} has new partitions, which are read once the others have caught up; Kafka keeps no order \
                 for a key that moved between two of the older ones",
                self.name
            ));
        }
        Ok(())
    }

    fn chosen(&self, count: usize, options: &Options) -> Result<Vec<i32>> {
        match options.partitions.last() {
            None => Ok((0..count as i32).collect()),
            Some(last) if (*last as usize) < count => Ok(options.partitions.iter().copied().collect()),
            Some(last) => Err(
                fault!(Input, "topic {} has no partition {last}", self.name; "name partitions from 0 to {}", count - 1),
            ),
        }
    }

    fn first_fetch(&self, number: i32, start: i64, held: std::ops::Range<i64>, skip_lost: bool) -> Result<i64> {
        let place = format!("topic {}, partition {number}", self.name);
        if start > held.end {
            return Err(fault!(
                Input, "{place} ends at offset {}, before the {start} to go on from: it has been cut short or created again", held.end;
                "check that this is the same cluster; if so, {}", TopicState::REMEDY
            ));
        }
        if start < held.start {
            let loss = format!("{place}: offsets {start} to {} were deleted before they were read", held.start - 1);
            if !skip_lost {
                return Err(fault!(Input, "{loss}"; "{}, or go on without them with --skip-lost", TopicState::REMEDY));
            }
            report::warning(&loss);
        }
        Ok(start.max(held.start))
    }

    /// Starts fetching the partitions whose time has come. A key that moved to a new partition has its older events in
    /// an older one, which must be applied first.
    pub fn fetch_due(&mut self, fetcher: &Fetcher) -> Result<()> {
        if self.feed.starts.len() == self.partitions.len() {
            return Ok(());
        }
        let is_fetched = |number: &i32| self.feed.starts.contains_key(number);
        let older_are_done =
            self.partitions.iter().all(|(number, own)| own.next >= own.goal || (own.is_late && !is_fetched(number)));
        let mut list = TopicPartitionList::new();
        for (number, partition) in &mut self.partitions {
            if !self.feed.starts.contains_key(number) && (older_are_done || !partition.is_late) {
                list.add_partition_offset(&self.name, *number, Offset::Offset(partition.first))?;
                Arc::make_mut(&mut self.feed).starts.insert(*number, partition.start);
                partition.news.get_or_insert_default();
            }
        }
        if list.count() > 0 {
            fetcher.client.incremental_assign(&list)?;
        }
        Ok(())
    }

    pub fn has_caught_up(&self) -> bool {
        self.feed.starts.len() == self.partitions.len() && self.partitions.values().all(|own| own.next >= own.goal)
    }

    pub fn is_at_end(&self) -> bool {
        self.partitions.values().all(|own| own.next >= own.end)
    }

    /// Decodes messages of one of its partitions.
    pub fn decode(&mut self, fetched: &[Fetched], flattens: bool, history: &mut History) -> Result<Changes> {
        let number = fetched[0].partition();
        let next = self.partitions.get(&number).map_or(0, |partition| partition.next);
        let (reread, fresh) = fetched.split_at(fetched.partition_point(|message| message.offset() < next));
        for message in reread.chunks(1) {
            // It has been applied or set aside already.
            let _ = self.decode_all(message, flattens, history);
        }
        let Some(last) = fresh.last() else { return Ok(Changes::default()) };
        let changes = self.decode_all(fresh, flattens, history)?;
        let bytes = fresh.iter().map(Fetched::size).sum::<usize>();
        self.advance(number, last.offset() + 1, fresh.len() as u64, bytes as u64);
        Ok(changes)
    }

    fn decode_all(&mut self, fetched: &[Fetched], flattens: bool, history: &mut History) -> Result<Changes> {
        let flat: Vec<_> = fetched.iter().take_while(|_| flattens).map(|message| flatten(message.value()?)).collect();
        let messages = fetched.iter().enumerate().map(|(index, message)| Message {
            topic: &self.name,
            partition: message.partition(),
            offset: message.offset(),
            key: message.key(),
            value: flat.get(index).and_then(Option::as_deref).or(message.value()),
        });
        self.decoder.decode_messages(&self.feed, messages, history)
    }

    /// Takes note that all before `next` has been read, which was so many messages and bytes.
    pub fn advance(&mut self, number: i32, next: i64, records: u64, bytes: u64) {
        if let Some(partition) = self.partitions.get_mut(&number).filter(|partition| next > partition.next) {
            let (earlier_records, earlier_bytes) = partition.news.unwrap_or_default();
            (partition.next, partition.news) = (next, Some((earlier_records + records, earlier_bytes + bytes)));
        }
    }

    /// The progress of each partition that has made some since the last call.
    pub fn report(&mut self, fetcher: &Fetcher, group: &str, progress: &mut Vec<Progress>) {
        for (number, partition) in &mut self.partitions {
            let Some((records, bytes)) = partition.news.take() else { continue };
            partition.end = fetcher.known_end(&self.name, *number).unwrap_or(partition.end).max(partition.next);
            progress.push(Progress {
                topic: self.name.clone(),
                topic_id: self.feed.topic_id.clone(),
                group: Some(group.to_owned()),
                partition: *number,
                start: partition.start,
                next: partition.next,
                end: Some(partition.end),
                records,
                bytes,
            });
        }
    }
}
