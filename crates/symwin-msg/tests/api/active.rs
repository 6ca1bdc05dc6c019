use std::sync::mpsc::channel;

use symwin_hal::Error;
use symwin_msg::{Envelope, Match};

use crate::pair::*;

#[test]
fn active_messages_carry_a_header_and_never_match_a_tag() {
    Pair::each(|Pair { a, b, .. }| {
        for header in [vec![], pattern(5), pattern(Envelope::MAX_HEADER_BYTES)] {
            a.am_send(pattern(100_000), 3, &header).done();
            assert_eq!(b.probe(Match::ANY).unwrap(), None);
            let message = b.am_claim(3).done();
            assert!(message.envelope().header() == header);
            assert!(message.read().done() == pattern(100_000));
        }
        let too_long = a.am_send("", 3, &pattern(Envelope::MAX_HEADER_BYTES + 1)).outcome();
        assert!(matches!(too_long, Err(Error::InvalidArgument(_))));
    });
}

#[test]
fn a_handler_gets_its_id_in_order_and_outlives_a_panic() {
    Pair::each(|Pair { a, b, workers: [_, server] }| {
        a.am_send("early", 1, b"").done();
        let (tell, told) = channel();
        let handler = server.on_am(1, move |message| {
            assert_ne!(message.envelope().header(), b"panic");
            let from = message.endpoint().clone();
            from.send(message.read().done(), 0).done();
            tell.send(()).unwrap();
        });
        assert!(matches!(server.on_am(1, drop), Err(Error::InvalidArgument(_))));
        a.am_send("other", 2, b"").done();
        a.am_send("dropped", 1, b"panic").done();
        a.am_send("last", 1, b"").done();
        assert_eq!([a.recv(0).done(), a.recv(0).done()], [&b"early"[..], b"last"]);
        assert_eq!(b.am_claim(2).done().read().done(), b"other");

        drop(handler.unwrap());
        a.am_send("queued", 1, b"").done();
        assert_eq!(told.iter().count(), 2);
        assert_eq!(server.am_claim(1).done().read().done(), b"queued");
    });
}
