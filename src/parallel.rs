//! Sharing a loop among the cores.

/// Less work than this, in rows, is done sooner than a thread starts.
const LEAST_ROWS: usize = 16_384;

pub fn cores() -> usize {
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// The results of `work` on each item, in order. `rows` says how much work all of them are.
pub fn map<T: Sync, R: Send>(items: &[T], rows: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = cores().min(rows / LEAST_ROWS + 1);
    let mut shares = items.chunks(items.len().div_ceil(threads).max(1));
    let work_on = |share: &[T]| share.iter().map(&work).collect::<Vec<R>>();
    std::thread::scope(|scope| {
        let (own, others): (_, Vec<_>) =
            (shares.next(), shares.map(|share| scope.spawn(move || work_on(share))).collect());
        let others = others.into_iter().flat_map(|other| other.join().expect("a panic ends the process"));
        own.map(work_on).into_iter().flatten().chain(others).collect()
    })
}
