use std::sync::Arc;

use symwin_hal::Error;
use symwin_msg::{Buffer, BufferMut, RemoteKey, Span};

use crate::pair::*;

#[test]
fn puts_and_gets_touch_only_their_range() {
    Pair::each(|Pair { a, workers: [_, owner], .. }| {
        for len in [0, 1, 5000, (16 << 20) + 1] {
            let mut region = owner.expose(vec![255; len + 5]).unwrap();
            let remote = a.attach(RemoteKey::from_bytes(&region.key().to_bytes()).unwrap()).done();
            assert_eq!(remote.nbytes(), len + 5);
            remote.put(pattern(len), 3).done();
            a.flush().done();
            let mut seen = vec![0; len + 5];
            region.read(&mut seen, 0).unwrap();
            assert!(seen == [&[255; 3][..], &pattern(len), &[255; 2]].concat());

            region.write(&[7], 2).unwrap();
            assert!(remote.get(vec![0; len + 1], 2).done() == [&[7][..], &pattern(len)].concat());
        }
    });
}

#[test]
fn a_close_flushes_its_puts() {
    Pair::each(|Pair { a, workers: [_, owner], .. }| {
        let region = owner.expose(vec![0; 1 << 20]).unwrap();
        let remote = a.attach(region.key()).done();
        remote.put(pattern(1 << 20), 0).done();
        a.close().done();
        let mut seen = vec![0; 1 << 20];
        region.read(&mut seen, 0).unwrap();
        assert!(seen == pattern(1 << 20));
    });
}

#[test]
fn bad_ranges_and_keys_are_refused() {
    Pair::each(|Pair { a, workers: [ours, owner], .. }| {
        let refused =
            |outcome: Result<(), Error>| matches!(outcome, Err(Error::InvalidArgument(_)));
        let region = owner.expose(vec![0; 8]).unwrap();
        let remote = a.attach(region.key()).done();
        assert!(refused(remote.put("123", 6).outcome().map(drop)));
        assert!(refused(remote.get(vec![0; 2], usize::MAX).outcome().map(drop)));
        assert!(refused(region.read(&mut [0], 8)));
        assert!(refused(a.attach(ours.expose(vec![0]).unwrap().key()).outcome().map(drop)));
        assert!(refused(owner.expose(Vec::new()).map(drop)));
        assert_eq!(remote.get(vec![1; 8], 0).done(), [0; 8]);
    });
}

#[test]
fn a_dropped_region_lives_until_its_last_peer_lets_go() {
    struct Counted(Vec<u8>, #[expect(dead_code)] Arc<()>);
    // SAFETY: the vector keeps the promise.
    unsafe impl Buffer for Counted {
        fn span(&self) -> Span {
            self.0.span()
        }
    }
    // SAFETY: as above.
    unsafe impl BufferMut for Counted {
        fn span_mut(&mut self) -> Span {
            self.0.span_mut()
        }
    }
    Pair::each(|Pair { a, workers: [_, owner], .. }| {
        let alive = Arc::new(());
        let region = owner.expose(Counted(pattern(9), alive.clone())).unwrap();
        let key = region.key();
        abandon(a.attach(key));
        let remote = a.attach(key).done();
        drop(region);
        assert!(matches!(a.attach(key).outcome(), Err(Error::Closed(_))));
        assert_eq!(remote.get(vec![0; 9], 0).done(), pattern(9));
        remote.put("x", 0).done();
        assert_eq!(Arc::strong_count(&alive), 2);
        drop(remote);
        eventually(|| Arc::strong_count(&alive) == 1);
    });
}
