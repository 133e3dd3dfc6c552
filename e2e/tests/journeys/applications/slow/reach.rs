//! Clients from outside: other names, another CA, or no certificate.

use anyhow::Context;
use k8s_openapi::api::core::v1::Service;
use quorate_e2e::{Application, Authority, Etcd, Identity, Journey, Library, Operator, eventually};
use serde_json::json;

use crate::applications::{page::Example, refused};

/// Only ever a name to check a certificate against. Nothing dials it.
const BALANCER: &str = "192.0.2.10";

#[test]
fn clients_come_through_a_load_balancer_with_their_own_ca_or_with_no_certificate() {
    Journey::using([Operator::Cluster]).run(async |ns| {
        let example = Example::create(ns, json!({"size": 1})).await?;
        let etcd = &example.etcd;
        let reach = async |name: &str| {
            let member = etcd.serving().await?.pop().context("no member serves")?;
            anyhow::Ok(etcd.connect_as(&member, name).await?.get("key", None).await.map(drop)?)
        };
        refused(reach(BALANCER).await, "lacks")?;
        example.follow("From outside").await?;
        let service = json!(ns.api::<Service>().get("example-client").await?);
        assert_eq!(service["spec"]["type"], "LoadBalancer");
        assert_eq!(service["metadata"]["annotations"]["example.com/internal"], "true");
        let address = json!({"status": {"loadBalancer": {"ingress": [{"ip": BALANCER}]}}}).to_string();
        ns.kubectl(&["patch", "service/example-client", "--subresource=status", "--type=merge", "-p", &address])
            .await?;
        for name in ["etcd.example.com", BALANCER] {
            eventually(&format!("{name} in the certificate"), async || reach(name).await).await?;
        }

        let mut secret = example.secret("shop").await?;
        let issued = Authority::new()?.issue("shop", &[])?;
        ns.secret("company-ca", &[("ca.crt", &issued.authority)]).await?;
        let identity = Identity { authority: secret["ca.crt"].clone(), ..issued };
        let stranger = Etcd { tls: Some(identity), ..ns.etcd("example") };
        assert!(stranger.put("/shop/key", "").await.is_err());
        example.follow("Clients of another CA").await?;
        eventually("the other CA's client", async || stranger.put("/shop/key", "").await).await?;
        refused(stranger.put("/other", "").await, "permission denied")?;

        example.follow("Clients without a certificate").await?;
        secret.retain(|key, _| !key.starts_with("tls."));
        for library in [Library::Python, Library::Node] {
            Application::start(library, &secret)?.put("/shop/key", "value").await?;
        }
        refused(stranger.put("/shop/key", "").await, "user name is empty")
    });
}
