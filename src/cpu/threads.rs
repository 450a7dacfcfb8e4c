use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Runs each of `count` tasks once. The threads end with the call: a pool would not survive a fork.
pub(super) fn for_each_task(count: usize, threads: usize, task: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < count)
            .for_each(&task)
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(count) {
            // If the system refuses a thread, the others take its share.
            _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
