use symwin_hal::Error;
use symwin_msg::{Options, Wait};

use crate::pair::*;

#[test]
fn a_stream_has_no_bounds_and_a_read_may_exceed_the_unread_limit() {
    let mut options = Options::default();
    options.max_unread_bytes = 1 << 20;
    Pair::each_with(options, |Pair { a, b, .. }| {
        let all = pattern(9_000_000);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                all.chunks(700_001).for_each(|chunk| drop(a.write(chunk.to_vec()).done()))
            });
            let reads =
                [0, 1, 999, 8_000_000, 999_000].map(|len| b.read_exact(vec![0; len]).done());
            assert!(reads.concat() == all);
        });
    });
}

#[test]
fn a_read_that_cannot_be_filled_takes_nothing() {
    Pair::each(|Pair { a, b, .. }| {
        a.write("abc").done();
        let short = b.read_exact(vec![0; 4]).wait_timeout(BRIEFLY);
        assert!(matches!(short, Err(Error::Timeout { .. })));
        a.close().done();
        assert!(matches!(b.read_exact(vec![0; 4]).outcome(), Err(Error::Closed(_))));
        assert_eq!(b.read_into(vec![0; 4]).done(), (b"abc\0".to_vec(), 3));
        assert!(matches!(b.read_into(vec![0; 4]).outcome(), Err(Error::Closed(_))));
    });
}
