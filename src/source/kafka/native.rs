//! The parts of librdkafka that rdkafka does not wrap: batches of messages, errors with their place, and topic ids.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::Result;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};

use super::properties::{Properties, unusable};

/// Keeps OpenSSL from freeing itself at exit under librdkafka's threads, which nobody waits for.
pub fn keep_openssl_at_exit() {
    const OPENSSL_INIT_NO_ATEXIT: u64 = 0x0008_0000;
    unsafe extern "C" {
        fn OPENSSL_init_crypto(options: u64, settings: *const c_void) -> c_int;
    }
    // SAFETY: it may be called at any time, from any thread, with no settings.
    unsafe { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, std::ptr::null()) };
}

/// A pointer, and the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: nothing else frees it.
            unsafe { self.1(self.0) }
        }
    }
}

/// The client that fetches messages.
pub struct Fetcher {
    // It must go before its client does.
    queue: Owned<sys::rd_kafka_queue_t>,
    pub client: BaseConsumer,
}

// SAFETY: librdkafka's queues have locks of their own.
unsafe impl Send for Fetcher {}
unsafe impl Sync for Fetcher {}

impl Fetcher {
    pub fn new(properties: &Properties, group_id: &str) -> Result<Fetcher> {
        let client: BaseConsumer = properties.client()?.set("group.id", group_id).create().map_err(unusable)?;
        // SAFETY: the client is alive, and has this queue because it has a group.
        let queue = unsafe { sys::rd_kafka_queue_get_consumer(client.client().native_ptr()) };
        Ok(Fetcher { queue: Owned(queue, sys::rd_kafka_queue_destroy), client })
    }

    /// Up to `most` messages, of those that come within `wait`.
    pub fn fetch(&self, most: usize, wait: Duration) -> Vec<Fetched<'_>> {
        let mut messages = Vec::<Fetched>::with_capacity(most);
        // SAFETY: there is room for `most` pointers, `Fetched` is laid out as one, and the count says how many are set.
        unsafe {
            let count =
                sys::rd_kafka_consume_batch_queue(self.queue.0, millis(wait), messages.as_mut_ptr().cast(), most);
            messages.set_len(count.max(0) as usize);
        }
        messages
    }

    /// The partition's end as the last fetch saw it.
    pub fn known_end(&self, topic: &str, partition: i32) -> Option<i64> {
        let (topic, mut low, mut high) = (CString::new(topic).ok()?, -1, -1);
        let client = self.client.client().native_ptr();
        // SAFETY: all pointers outlive the call.
        unsafe { sys::rd_kafka_get_watermark_offsets(client, topic.as_ptr(), partition, &mut low, &mut high) };
        (high >= 0).then_some(high)
    }
}

/// A message, or an error in the place of one.
#[repr(transparent)]
pub struct Fetched<'a>(*mut sys::rd_kafka_message_t, PhantomData<&'a Fetcher>);

impl Fetched<'_> {
    fn fields(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message lives until this is dropped.
        unsafe { &*self.0 }
    }

    /// Some errors are of no topic.
    pub fn topic(&self) -> Option<&str> {
        let topic = self.fields().rkt;
        // SAFETY: the message holds a reference to its topic.
        (!topic.is_null()).then(|| unsafe { CStr::from_ptr(sys::rd_kafka_topic_name(topic)) }.to_str().ok())?
    }

    pub fn has_partition_of(&self, other: &Fetched) -> bool {
        self.fields().rkt == other.fields().rkt && self.partition() == other.partition()
    }

    pub fn partition(&self) -> i32 {
        self.fields().partition
    }

    pub fn offset(&self) -> i64 {
        self.fields().offset
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.bytes(self.fields().key, self.fields().key_len)
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.bytes(self.fields().payload, self.fields().len)
    }

    pub fn size(&self) -> usize {
        self.fields().key_len + self.fields().len
    }

    fn bytes(&self, start: *const c_void, length: usize) -> Option<&[u8]> {
        // SAFETY: both are fields of the message, which owns the bytes.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), length) })
    }

    pub fn is_message(&self) -> bool {
        self.fields().err == sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR
    }

    /// Of an error: its code, and librdkafka's words for it.
    pub fn error(&self) -> (RDKafkaErrorCode, String) {
        (self.fields().err.into(), String::from_utf8_lossy(self.value().unwrap_or_default()).into_owned())
    }
}

impl Drop for Fetched<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing else frees it.
        unsafe { sys::rd_kafka_message_destroy(self.0) }
    }
}

pub struct Description {
    pub name: String,
    /// Brokers before Kafka 2.8 give topics none.
    pub id: Option<String>,
    pub partition_count: usize,
    pub error: RDKafkaErrorCode,
}

/// Asks a broker about topics, which must differ from each other.
pub fn describe<C: ConsumerContext>(
    client: &BaseConsumer<C>,
    topics: &[&str],
    wait: Duration,
) -> KafkaResult<Vec<Description>> {
    let names = topics.iter().map(|name| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // librdkafka would ask the controller, which may be away while another broker answers.
    let metadata = client.fetch_metadata(topics.first().copied(), wait)?;
    let brokers = metadata.brokers().iter().map(|broker| broker.id());
    let broker = brokers.max_by_key(|id| *id == metadata.orig_broker_id());
    let broker = broker.ok_or(KafkaError::MetadataFetch(RDKafkaErrorCode::BrokerNotAvailable))?;
    let client = client.client().native_ptr();
    // SAFETY: each object is made here and freed on return, and the descriptions are copied while their event lives.
    unsafe {
        let topics = sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let topics = Owned(topics, sys::rd_kafka_TopicCollection_destroy);
        let options =
            sys::rd_kafka_AdminOptions_new(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let options = Owned(options, sys::rd_kafka_AdminOptions_destroy);
        sys::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(wait), std::ptr::null_mut(), 0);
        sys::rd_kafka_AdminOptions_set_broker(options.0, broker, std::ptr::null_mut(), 0);
        let queue = Owned(sys::rd_kafka_queue_new(client), sys::rd_kafka_queue_destroy);
        sys::rd_kafka_DescribeTopics(client, topics.0, options.0, queue.0);

        // The request has its own time limit, and always ends in an event.
        let event = Owned(sys::rd_kafka_queue_poll(queue.0, -1), sys::rd_kafka_event_destroy);
        let code = if event.0.is_null() { RDKafkaErrorCode::Fail } else { sys::rd_kafka_event_error(event.0).into() };
        if code != RDKafkaErrorCode::NoError {
            return Err(KafkaError::MetadataFetch(code));
        }
        let (result, mut count) = (sys::rd_kafka_event_DescribeTopics_result(event.0), 0);
        let described = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        Ok((0..count).map(|index| copy_description(*described.add(index))).collect())
    }
}

/// # Safety
/// The description must be alive.
unsafe fn copy_description(topic: *const sys::rd_kafka_TopicDescription_t) -> Description {
    unsafe {
        let text = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
        let (id, mut partition_count) = (sys::rd_kafka_TopicDescription_topic_id(topic), 0);
        let has_id = sys::rd_kafka_Uuid_most_significant_bits(id) | sys::rd_kafka_Uuid_least_significant_bits(id) != 0;
        sys::rd_kafka_TopicDescription_partitions(topic, &mut partition_count);
        Description {
            name: text(sys::rd_kafka_TopicDescription_name(topic)),
            id: has_id.then(|| text(sys::rd_kafka_Uuid_base64str(id))),
            partition_count,
            error: sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)).into(),
        }
    }
}

fn millis(time: Duration) -> c_int {
    time.as_millis().try_into().unwrap_or(c_int::MAX)
}
