//! The bound on backups at once.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{
    Router,
    http::{Method, StatusCode},
};
use futures::future::try_join_all;
use quorate_e2e::{Journey, Store, condition, eventually, holds};
use serde_json::json;

use super::{BACKUP, OPERATORS, spec};

#[test]
fn a_stalled_store_takes_half_of_the_places_and_delays_no_other() {
    Journey::using(OPERATORS).run(async |ns| {
        let (etcd, bucket) = tokio::try_join!(ns.cluster("db", json!({"size": 1})), ns.bucket(Store::S3))?;
        let uploads = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&uploads);
        let answers_but_takes_nothing = move |method: Method| async move {
            if method == Method::PUT {
                counter.fetch_add(1, Ordering::SeqCst);
                std::future::pending::<()>().await;
            }
            StatusCode::NOT_FOUND
        };
        let listener = tokio::net::TcpListener::bind((ns.testbed.hub, 0)).await?;
        let mut stalled = bucket.clone();
        stalled.endpoint = ns.testbed.url(listener.local_addr()?.port());
        tokio::spawn(axum::serve(listener, Router::new().fallback(answers_but_takes_nothing)).into_future());

        let names: Vec<_> = (0..11).map(|number| format!("stalled-{number}")).collect();
        let create = |name: &String| {
            let mut spelt = stalled.clone();
            spelt.endpoint += &format!("/{name}");
            spec(&etcd, &spelt, name)
        };
        try_join_all(names.iter().map(|name| ns.put(BACKUP, name, create(name)))).await?;
        let begun = || uploads.load(Ordering::SeqCst);
        eventually("five uploads", async || holds!(begun() >= 5, "{} began", begun())).await?;
        ns.put(BACKUP, "sound", spec(&etcd, &bucket, "sound")).await?;
        ns.succeeded(BACKUP, "sound").await?;
        eventually("six that say that they wait", async || {
            let all = try_join_all(names.iter().map(|name| ns.get(BACKUP, name))).await?;
            let waits = |kind| all.iter().filter(|one| condition(&one["status"], kind)["reason"] == "Queued").count();
            holds!([waits("Waiting"), waits("Ready")] == [6; 2], "{} do", waits("Waiting"))
        })
        .await?;
        assert_eq!(begun(), 5);
        Ok(())
    });
}
