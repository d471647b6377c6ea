//! A write invalidates what it may have changed, and no more.

use crate::fleet::instances;
use crate::harness::*;

fn write(seawall: &Seawall, method: &str, target: &str, status: &str) -> Request {
    seawall.request(method, target).header("reply-status", status)
}

#[tokio::test]
async fn a_redirect_from_a_row_acts_as_a_success() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.assert_ends(write(&seawall, "POST", "/notes/7", "302"), &["/notes/7/raw"], &["/notes/8"]).await;
    seawall.assert_ends(write(&seawall, "DELETE", "/notes/first", "303"), &["/notes/first/raw"], &["/notes/8"]).await;
    seawall.assert_ends(write(&seawall, "PUT", "/notes", "302"), &["/notes"], &["/notes/8"]).await;
}

#[tokio::test]
async fn a_delete_is_a_write_to_a_row_unless_it_is_to_the_root() {
    let upstream = Upstream::answering(obliging).await;
    for status in ["302", "500"] {
        let seawall = Seawall::start(&upstream, CATCH_ALL).await;
        seawall
            .assert_ends(write(&seawall, "DELETE", "/users/ann", status), &["/users/ann/posts"], &["/users/bob"])
            .await;
        for (method, target) in [("DELETE", "/"), ("DELETE", "/()"), ("POST", "/()"), ("POST", "/users()")] {
            seawall.assert_ends(write(&seawall, method, target, status), &[], &["/users/bob"]).await;
        }
    }
}

#[tokio::test]
async fn a_create_that_redirects_ends_the_nulls_of_its_collection() {
    let upstream = Upstream::answering(obliging).await;
    for target in ["/notes", "/notes.xml", "/notes:batchCreate"] {
        let seawall = Seawall::start(&upstream, CATCH_ALL).await;
        seawall.assert_ends(write(&seawall, "POST", target, "302"), &["/notes", "/notes/absent"], &["/notes/8"]).await;
    }
}

#[tokio::test]
async fn a_post_to_a_slug_reaches_beneath_it_and_one_to_a_collection_does_not() {
    let upstream = Upstream::answering(obliging).await;
    let config = format!("{CATCH_ALL}[[route]]\npath = '/store/products/{{id}}'\nttl = '5m'");
    for status in ["200", "302", "500"] {
        let seawall = Seawall::start(&upstream, &config).await;
        for collection in ["/users", "/api/users", "/app/v2/users", "/teams/7/users", "/store/products"] {
            seawall.assert_ends(write(&seawall, "POST", collection, status), &[], &[&format!("{collection}/1")]).await;
        }
        seawall.assert_ends(write(&seawall, "POST", "/admin/users", "201"), &[], &["/admin/users/1"]).await;
        let post = write(&seawall, "POST", "/shops/acme", status);
        seawall.assert_ends(post, &["/shops/acme/items", "/shops/acme/7"], &["/shops/other/items"]).await;
    }
}

#[tokio::test]
async fn a_method_in_a_body_counts_without_any_rule() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let post = || seawall.request("POST", "/cart");
    seawall.assert_ends(post().body("payment_method=put"), &[], &["/cart/1"]).await;
    seawall.assert_ends(post().json(r#"{"_method":"DELETE"}"#), &["/cart/1"], &["/shops/1"]).await;
    let in_pieces = post().header("transfer-encoding", "chunked").body("4\r\n_met\r\n7\r\nhod=put\r\n0\r\n\r\n");
    seawall.assert_ends(in_pieces, &["/cart/1"], &["/shops/1"]).await;
}

#[tokio::test]
async fn a_login_alone_identifies_its_caller() {
    type Fields = &'static [(&'static str, &'static str)];
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let with = |request: Request, fields: Fields| {
        fields.iter().fold(request, |request, (name, value)| request.header(name, value))
    };
    let cases: [(Fields, Fields, bool); 9] = [
        (&[("cookie", "sid=a"), ("x-csrf-token", "1")], &[("cookie", "sid=a")], true),
        (&[("cookie", "app=b; csrftoken=1"), ("x-csrf-token", "1")], &[("cookie", "app=b; csrftoken=2")], true),
        (&[("cookie", "PHPSESSID=c; view=grid")], &[("cookie", "PHPSESSID=c")], true),
        (&[("authorization", "d"), ("cookie", "sid=d; lang=en")], &[("authorization", "d")], true),
        (&[("x-user-token", "e"), ("cookie", "view=grid")], &[("x-user-token", "e")], true),
        (&[("cookie", "sid=f"), ("x-csrf-token", "1")], &[("cookie", "sid=x"), ("x-csrf-token", "1")], false),
        (&[("cookie", "app=g; consent=yes")], &[("cookie", "app=x; consent=yes")], false),
        (
            &[("cookie", "consent=yes"), ("x-user-token", "h")],
            &[("cookie", "consent=yes"), ("x-user-token", "x")],
            false,
        ),
        (&[("x-api-key", "app"), ("x-user-token", "i")], &[("x-api-key", "app"), ("x-user-token", "x")], false),
    ];
    for (reader, writer, is_ended) in cases {
        repeat_until(with(seawall.get("/cart"), reader), Response::is_hit).await;
        with(seawall.request("POST", "/checkout"), writer).await;
        assert_eq!(with(seawall.get("/cart"), reader).await.is_hit(), !is_ended, "{reader:?} {writer:?}");
    }
}

#[tokio::test]
async fn a_conflict_ends_the_copies_of_its_own_path_alone() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for status in ["409", "412"] {
        let (ended, spared) = (["/notes/7", "/notes/7?full"], ["/notes", "/notes/7/raw"]);
        seawall.assert_ends(write(&seawall, "PUT", "/notes/7", status), &ended, &spared).await;
    }
}

#[tokio::test]
async fn callers_who_share_a_credential_stay_apart() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let with = |request: Request, fields: &[(&str, &str)]| {
        fields.iter().fold(request, |request, (name, value)| request.header(name, value))
    };
    let pairs: [[&[(&str, &str)]; 2]; 3] = [
        [&[("cookie", "sid=ann; consent=yes")], &[("cookie", "sid=bob; consent=yes")]],
        [&[("x-api-key", "app"), ("authorization", "ann")], &[("x-api-key", "app"), ("authorization", "bob")]],
        [&[("x-user-token", "ann")], &[("x-user-token", "bob")]],
    ];
    for [ann, bob] in pairs {
        // The write has a credential that the reads lack, and they have a header that only looks like one.
        let reads = || [ann, bob, &[]].map(|caller| with(seawall.get("/cart").header("x-group-by", "day"), caller));
        for read in reads() {
            repeat_until(read, Response::is_hit).await;
        }
        with(seawall.request("POST", "/events").header("x-csrf-token", "once"), ann).await;
        let [of_ann, of_bob, of_guest] = reads();
        assert_eq!([of_ann.await.is_hit(), of_bob.await.is_hit(), of_guest.await.is_hit()], [false, true, true]);
    }
}

#[tokio::test]
async fn a_template_that_finds_nothing_ends_only_the_tags_that_it_could_have_made() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/receipts" => obliging(call).header("surrogate-key", "order:9"),
        _ => obliging(call),
    })
    .await;
    let routes = ["order", "shop"]
        .map(|kind| format!("[[route]]\npath = '/{kind}/{{id}}'\nttl = '1m'\ntags = ['{kind}:{{id}}']\n"));
    let rule = "[[write]]\npath = '/checkout'\ninvalidates = ['order:{response:$.id}']\n";
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}{}{rule}", routes.concat())).await;
    for status in ["200", "500"] {
        let action = write(&seawall, "POST", "/checkout", status);
        seawall.assert_ends(action, &["/order/1", "/receipts"], &["/shop/1", "/items/1"]).await;
    }
}

#[tokio::test]
async fn a_write_of_unknown_outcome_spares_what_is_beneath_a_path_that_is_no_row() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.assert_ends(write(&seawall, "PUT", "/", "hang-up"), &["/"], &["/items", "/items/1"]).await;
    seawall.assert_ends(write(&seawall, "PUT", "/items", "500"), &["/items"], &["/items/1"]).await;
    seawall.assert_ends(write(&seawall, "PUT", "/items/1", "500"), &["/items/1/notes"], &["/items/2"]).await;
}

#[tokio::test]
async fn what_is_fetched_after_a_write_of_unknown_outcome_still_covers_for_errors() {
    let failing_later = |call: Call| if call.nth > 2 { Reply::status(503) } else { obliging(call) };
    let upstream = Upstream::answering(failing_later).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.get("/items/1").await;
    write(&seawall, "PUT", "/items/1", "500").await;
    assert_eq!(seawall.get("/items/1").await.text(), "v2");
    outlive(1000).await;
    let covered = seawall.get("/items/1").await;
    assert_eq!((covered.text(), covered.detail()), ("v2", Some("stale")));
}

#[tokio::test]
async fn a_write_through_an_instance_without_a_rule_ends_what_the_rule_could_have_named() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    let without = format!(
        "{}{CATCH_ALL}[[route]]\npath = '/shop/{{id}}'\nttl = '5m'\ntags = ['shop:{{id}}']\n",
        redis.config("")
    );
    let with = format!("{without}[[write]]\npath = '/edit'\ninvalidates = ['shop:{{request:$.id}}']");
    let ([running], [lacking]) = (instances(&upstream, &with).await, instances(&upstream, &without).await);
    running.prime(&["/shop/1", "/shop/2", "/other"]).await;
    eventually("the entries in Redis", async || redis.keys("*:value:*").await.len() == 3).await;
    lacking.request("POST", "/edit").json(r#"{"id":[1,2]}"#).await;

    let [restored] = instances(&upstream, &with).await;
    assert_eq!(running.hits_among(&["/shop/1", "/other"]).await, ["/other"]);
    assert_eq!(restored.hits_among(&["/shop/2", "/other"]).await, ["/other"]);
}
