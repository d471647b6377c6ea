//! Formats and paging, without sockets.

use std::io::Write as _;

use proptest::prelude::*;

use super::*;
use crate::gate::id::Id;
use crate::seeded;

fn reader(keys: &str) -> PageReader {
    let route = "path = '/{id}'\nshared = true\nerror_when = '@.code == 500'";
    let text = format!("upstream.url = 'http://a'\n[[route]]\n{route}\n[route.gate]\nsource = '/ids'\n{keys}");
    let route = config::parse(&text).unwrap().routes.remove(0);
    PageReader::new(&route.gate.unwrap(), route.error_when.as_ref())
}

#[track_caller]
fn assert_lists(keys: &str, bytes: impl AsRef<[u8]>, ids: &[impl AsRef<str>]) -> SourcePage {
    let mut reader = reader(keys);
    let page = reader.read(bytes.as_ref()).unwrap();
    assert_eq!(reader.loaded_ids.finish(), Ok(ids.len()));
    assert!(ids.iter().all(|id| reader.loaded_ids.contains(Id::read(id.as_ref(), None).whole)));
    page
}

#[track_caller]
fn assert_refused(keys: &str, bytes: impl AsRef<[u8]>, cause: &str) {
    let mut reader = reader(keys);
    let error = reader.read(bytes.as_ref()).and_then(|_| reader.loaded_ids.finish()).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn lines_are_read_as_people_save_them() {
    for text in
        ["1\n2\n3", "\u{feff}1\r\n\r\n 2\t\r\n3\u{a0}\r\n", "id\n\"1\"\n'2',\n\" 3\";\n", "# a, b\n1\n2\n3\n3\n"]
    {
        assert_lists("", text, &["1", "2", "3"]);
        assert_lists("", gzip(text), &["1", "2", "3"]);
    }
    assert_lists("", "ann\n\"smith, bob\"\no'neil\n", &["ann", "smith, bob", "o'neil"]);
}

#[test]
fn lines_that_could_be_misread_are_refused() {
    assert_refused("", "1\n2,Bakery\n", "line 2 has several columns");
    assert_refused("", "\"1\",\"2\"\n", "several columns");
    assert_refused("", "1\r2\r3\r", "LF or CRLF");
    assert_refused("", "9.00719E+15\n", "spreadsheet");
    assert_refused("", "[1,2]", "set `ids`");
    assert_refused("", b"\xff\xfe1\0", "UTF-16");
    assert_refused("", b"caf\xe9", "not UTF-8");
    assert_refused("", "7".repeat(2000), "longer than");
    assert_refused("", "id\n", "no ids");
    assert_refused("", &gzip("1\n2\n3\n")[..20], "");
}

#[test]
fn an_export_is_read_by_its_id_column() {
    for text in [
        "id,name\n1,Ann\n2,Bob\n3,Eve",
        "\u{feff}\"name\";\"ID\"\r\n\"a;b\";\"1\"\r\n\r\n;\r\n\"two\r\nlines\";2\r\nno id yet;\r\nc; 3\r\n",
        "Shops, as of Monday\n\nowner_id\tid\n9\t1\n9\t2\nowner_id\tid\n9\t3\n",
        "```csv\nname,id\na,1\n# more\nb,2\nc,3\n```\n",
        "id,name\r1,a\r2,b\r3,c\r",
    ] {
        assert_eq!(assert_lists("", text, &["1", "2", "3"]).rows, 3);
        assert_lists("", gzip(text), &["1", "2", "3"]);
    }
    assert_lists("", b"id,name\n1,caf\xe9\n", &["1"]);
    assert_lists("id = '{query:sku}'", "id,sku\n1,70\n2,80\n", &["70", "80"]);
}

#[test]
fn an_export_that_could_be_misread_is_refused() {
    assert_refused("", "number,name\n1,a\n", "line 1 has several columns, and none is headed `id`");
    assert_refused("", "id,name,ID\n1,a,2\n", "line 1 heads several columns `id`");
    assert_refused("", "name,id\na,1\nb, c,2\n", "row 2 below the headings has 3 columns, not 2");
    assert_refused("", "id,name\n1,a\n2,\"b\n3,c\n", "row 2 below the headings opens a quote");
    assert_refused("", format!("id,name\n1,\"{}", "b\n".repeat(1 << 20)), "over 1 MiB");
    assert_refused("", "id,name\n1;a\n", "another separator");
    assert_refused("", "id,name\n9.00719E+15,a\n", "spreadsheet");
    assert_refused("", "id,name\n", "no ids");
}

#[test]
fn json_is_read_in_every_layout() {
    let ids = ["1", "18446744073709551615", "c"];
    assert_lists("ids = '$[*]'", "\u{feff}[1,\r\n18446744073709551615,\"c\",null]\n", &ids);
    assert_lists("ids = '$.a.ids'", gzip(r#"{"a":{"ids":[1,18446744073709551615,"c"]}}"#), &ids);
    assert_lists("ids = '$.id'", "{\"id\":1}\r\n\r\n{\"id\":18446744073709551615}\n{\"id\":\"c\"}", &ids);
    assert_lists("ids = '$..id'", r#"[{"id":1,"a":{"id":18446744073709551615}},{"id":"c"}]"#, &ids);
    assert_lists("ids = '$.a[*].id'", r#"{"a":{"x":{"id":1},"y":{"id":"c"}}}"#, &["1", "c"]);
}

#[test]
fn a_long_list_is_read_in_batches() {
    let rows: Vec<String> = (0..9000).map(|n| format!(r#"{{"id":{n},"also":"x{n}","open":{}}}"#, n % 2 == 0)).collect();
    let text = format!(r#"{{"data":[{}],"next":"/more"}}"#, rows.join(","));
    let even: Vec<String> = (0..9000).step_by(2).flat_map(|n| [n.to_string(), format!("x{n}")]).collect();
    let page = assert_lists("ids = '$.data[?@.open == true][\"also\",\"id\"]'\nnext = '$.next'", text, &even);
    assert_eq!((page.rows, &*page.last_id, page.next.as_deref()), (9000, "8998", Some("/more")));
}

#[test]
fn broken_json_is_refused_with_its_cause() {
    let keys = "ids = '$.data[*]'\ntotal = '$.count'";
    assert_refused(keys, "\n<!DOCTYPE html>", "HTML");
    assert_refused(keys, r#"{"data":[1,2"#, "not JSON");
    assert_refused(keys, "[".repeat(5000), "not JSON");
    assert_refused(keys, r#"{"data":[1],"code":500}"#, "error_when");
    assert_refused(keys, r#"{"results":[1],"count":1}"#, "check `ids`");
    assert_refused(keys, r#"{"data":[9007199254740993.0]}"#, "as a string");
    assert_refused(keys, r#"{"data":[1]}"#, "`total` finds no");
    assert_refused(keys, r#"{"data":[1,2,2,2],"count":4}"#, "2 ids of a `total` of 4");
    assert_refused(keys, format!(r#"{{"a":"{}"}}"#, "x".repeat(17 << 20)), "too large");
}

/// Pages through a server that answers a target with a list of ids or a status, and returns every id.
fn crawl(template: &str, server: impl Fn(&str) -> Result<Vec<u64>, u16>) -> Result<Vec<u64>, String> {
    let (mut paging, mut found) = (Paging::new(template, 0, false), Vec::new());
    loop {
        let more = match server(paging.target().split_once('=').unwrap().1) {
            Ok(ids) => {
                found.extend(&ids);
                let last_id = ids.last().map(u64::to_string).unwrap_or_default();
                let checksum = ids.first().copied().unwrap_or(0);
                paging.turn(&SourcePage { rows: ids.len() as u64, last_id, checksum, ..SourcePage::default() }, false)
            }
            Err(status) => paging.refused(StatusCode::from_u16(status).unwrap()),
        };
        if !more? {
            return Ok(std::collections::BTreeSet::from_iter(found).into_iter().collect());
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_kind_of_server_gives_up_all_its_rows(rows in 1..60u64, size in 2..12u64) {
        let all = Ok((1..=rows).collect::<Vec<u64>>());
        let after = |skip: u64| (skip + 1..=rows).take(size as usize).collect::<Vec<u64>>();
        let number = |text: &str| text.parse::<u64>().unwrap();
        let from_one = |zero: Result<Vec<u64>, u16>| crawl("/?p={page}", |page| match number(page) {
            0 => zero.clone(),
            page => Some(after((page - 1) * size)).filter(|ids| !ids.is_empty()).ok_or(404),
        });
        prop_assert_eq!(&crawl("/?p={page}", |page| Ok(after(number(page) * size))), &all);
        for zero in [Err(404), Err(422), Ok(Vec::new()), Ok(after(0))] {
            prop_assert_eq!(&from_one(zero), &all);
        }
        prop_assert_eq!(&crawl("/?skip={offset}", |skip| Ok(after(number(skip)))), &all);
        prop_assert_eq!(&crawl("/?after={last_id}", |id| Ok(after(number(id)))), &all);
        let zero_is_no_id = |id: &str| if id == "0" { Err(400) } else { Ok(after(id.parse().unwrap_or(0))) };
        prop_assert_eq!(&crawl("/?after={last_id}", zero_is_no_id), &all);
        if rows > size && rows % size != 0 {
            let repeats_its_last = |page: &str| Ok(after(number(page).min((rows - 1) / size) * size));
            prop_assert_eq!(&crawl("/?p={page}", repeats_its_last), &all);
        }
    }

    #[test]
    fn no_bytes_cause_a_panic(text in r#"[\[\]{}",:0-9a\r\n\x00é #-]{0,40}"#) {
        let _ = (reader("").read(text.as_bytes()), reader("ids = '$.a[*]'").read(text.as_bytes()));
    }
}

#[test]
fn an_offset_skips_no_row_for_a_heading_or_for_rows_with_two_ids() {
    let lines = |rows: &[String]| rows.join("\n");
    let headed = |rows: &[String]| format!("slug\n{}", lines(rows));
    let headed_id = |rows: &[String]| format!("id\n{}", lines(rows));
    let twins = |rows: &[String]| {
        let rows: Vec<_> = rows.iter().map(|id| serde_json::json!({"sku": id, "also": {"sku": "x"}})).collect();
        serde_json::json!({ "data": rows }).to_string()
    };
    type Layout<'a> = &'a dyn Fn(&[String]) -> String;
    let layouts: [(&str, Layout); 4] = [("", &lines), ("", &headed), ("", &headed_id), ("ids = '$..sku'", &twins)];
    for ((keys, layout), count, size) in
        layouts.into_iter().flat_map(|it| [(it, 1, 5), (it, 6, 5), (it, 20, 5), (it, 43, 12)])
    {
        let all: Vec<String> = (0..count).map(|number| format!("row-{number}")).collect();
        let (mut paging, mut reader) = (Paging::new("/?skip={offset}", 0, false), reader(keys));
        loop {
            let skip = paging.target().split_once('=').unwrap().1.parse::<usize>().unwrap().min(count);
            let page = reader.read(layout(&all[skip..count.min(skip + size)]).as_bytes()).unwrap();
            if !paging.turn(&page, false).unwrap() {
                break;
            }
        }
        reader.loaded_ids.finish().unwrap();
        assert!(all.iter().all(|id| reader.loaded_ids.contains(Id::read(id, None).whole)), "{keys} {count} {size}");
    }
}

#[test]
fn a_link_to_more_pages_is_seen_however_the_ids_are_named() {
    for path in ["$.data[*].id", "$['data'][*].id", "$.data.*.id", "$..id"] {
        for (more, unfinished) in [
            (r#""next_page":0,"next":{"href":null}"#, false),
            (r#""next":"/2""#, true),
            (r#""meta":{"next":2}"#, true),
            (r#""next":null"#, false),
        ] {
            let page = assert_lists(&format!("ids = \"{path}\""), format!(r#"{{"data":[{{"id":1}}],{more}}}"#), &["1"]);
            assert_eq!(page.unfinished, unfinished, "{path} {more}");
        }
    }
    let keyed = r#"{"a":{"id":1,"tags":[1]},"b":{"id":2,"tags":[1]}}"#;
    assert_eq!(assert_lists("ids = '$.*.id'", keyed, &["1", "2"]).rows, 2);
    let rows = "{\"id\":1,\"tags\":[1],\"next\":2}\n{\"id\":2,\"tags\":[1],\"next\":3}";
    assert!(!assert_lists("ids = '$..id'", rows, &["1", "2"]).unfinished);
}

#[test]
fn a_list_that_did_not_end_properly_is_a_failure() {
    for template in ["/?p={page}", "/?p={offset}", "/?p={last_id}"] {
        assert!(crawl(template, |_| Ok(vec![1, 2])).unwrap_err().contains("a page repeats"));
        assert!(crawl(template, |_| Err(404)).unwrap_err().contains("404"));
        assert!(crawl(template, |at| if at == "0" { Ok(vec![1]) } else { Err(500) }).is_err());
        assert!(crawl(template, |at| if at == "0" { Err(500) } else { Ok(vec![]) }).is_err());
    }
    let first_of_many = reader("ids = '$.results[*]'").read(&br#"{"results":[1],"next":"/?page=2"}"#[..]).unwrap();
    assert!(Paging::new("/", 0, false).turn(&first_of_many, false).unwrap_err().contains("more pages"));
    let circular = SourcePage { rows: 1, next: Some("/".to_owned()), ..SourcePage::default() };
    assert!(Paging::new("/", 0, false).turn(&circular, false).unwrap_err().contains("circle"));
}

#[test]
fn a_link_gives_only_a_path_and_a_query() {
    for (link, target) in [
        ("https://elsewhere.test:8/v1/ids?page=2#top", "/v1/ids?page=2"),
        ("//elsewhere.test?page=2", "/?page=2"),
        ("/ids?from=http://a/b c", "/ids?from=http://a/b%20c"),
        ("?from=http://a", "/v1/ids?from=http://a"),
        ("../v2/ids", "/v2/ids"),
        ("more?page=2", "/v1/more?page=2"),
    ] {
        let mut paging = Paging::new("/v1/ids?page=1", 0, true);
        assert_eq!(
            paging.turn(&SourcePage { rows: 1, next: Some(link.to_owned()), ..SourcePage::default() }, false),
            Ok(true)
        );
        assert_eq!(paging.target(), target);
    }
    let link = r#"</?a=1,2>; rel="prev", </?a=3,4>; title="next"; REL="next last", </?a=5>; rel=last"#;
    let headers = http::HeaderMap::from_iter([(header::LINK, HeaderValue::from_static(link))]);
    assert_eq!(paging::next_link(&headers).as_deref(), Some("/?a=3,4"));
}
