//! Declared users, and what may be added to the members' pods.

use quorate_e2e::{Etcd, Journey, Library, Operator, eventually, holds};
use serde_json::json;

use super::{page::Example, refused};

const DENIED: &str = "permission denied";

#[test]
fn declared_users_are_kept_as_the_spec_says_and_others_are_left_alone() {
    Journey::using([Operator::Cluster]).with_user_range().run(async |ns| {
        let example = Example::create(ns, json!({"size": 1})).await?;
        let etcd = &example.etcd;
        let mut shop = example.application(Library::Python, "shop").await?;
        let mut viewer = example.application(Library::Node, "viewer").await?;
        shop.put("/shop/price", "7").await?;
        assert_eq!(viewer.get("/shop/price").await?.as_deref(), Some("7"));
        refused(shop.put("/other", "").await, DENIED)?;
        refused(viewer.put("/shop/price", "0").await, DENIED)?;

        // Any write to a user or role would make the token stale, and a restart must not.
        shop.errors.clear();
        example.follow("Sidecars and claims").await?;
        shop.put("/shop/price", "8").await?;
        assert!(!shop.errors.iter().any(|error| error.contains("auth")), "{:?}", shop.errors);
        let member = etcd.serving().await?.remove(0).name;
        ns.kubectl(&["exec", &member, "-c", "helper", "--", "sh", "-c", "echo word >/scratch/file"]).await?;
        let mounts = json!(etcd.pod(&member).await?)["spec"]["containers"][0]["volumeMounts"].to_string();
        assert!(mounts.contains("/scratch"), "{mounts}");
        let claim = &etcd.claims().await?[&member]["metadata"];
        assert_eq!(
            (&claim["labels"]["team"], &claim["annotations"]["example.com/tier"]),
            (&json!("shop"), &json!("gold"))
        );

        etcd.client().await?.user_add("by-hand", "secret", None).await?;
        ns.secret("mine", &[("password", "first")]).await?;
        let read = json!([{"prefix": "/shop/", "access": "Read"}]);
        etcd.change(json!({"auth": {"users": [{"name": "shop", "permissions": read, "passwordSecret": "mine"}]}}))
            .await?;
        assert_eq!(etcd.client().await?.user_list().await?.users(), ["by-hand", "root", "shop"]);
        refused(example.secret("viewer").await, "not found")?;

        ns.secret("mine", &[("password", "second")]).await?;
        eventually("the new password in the user's Secret", async || {
            holds!(example.secret("shop").await?["password"] == "second", "it has another")
        })
        .await?;
        let mut shop = example.application(Library::Python, "shop").await?;
        assert_eq!(shop.get("/shop/price").await?.as_deref(), Some("8"));
        refused(shop.put("/shop/price", "9").await, DENIED)?;
        let mut old = Etcd { password: None, ..etcd.clone() }.client().await?;
        refused(
            old.update_user(Some(("shop".into(), "first".into()))).await.map_err(Into::into),
            "authentication failed",
        )
    });
}
