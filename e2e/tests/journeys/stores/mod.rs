//! The stores' fields, and stores that misbehave. `e2e/run stores` tests the client itself.

mod slow;

use quorate_e2e::{Journey, Operator, helm};
use serde_json::{Value, json};

use crate::backup::{BACKUP, reports};

/// Each of these fails before a request, to etcd or to a store.
#[test]
fn each_stores_fields_are_checked_at_apply_or_by_the_operator() {
    Journey::using([Operator::Backup]).run(async |ns| {
        let spec = |kind: &str, store: Value| {
            json!({"etcdEndpoints": [ns.etcd("db").url()], "storageType": kind, kind.to_lowercase(): store})
        };
        for (kind, store, named) in [
            ("GCS", Value::Null, "needs gcs"),
            ("OSS", Value::Null, "needs oss"),
            ("GCS", json!({"path": "gs://bucket"}), "gcs.path"),
            ("OSS", json!({"path": "b/k", "caSecret": "A B"}), "oss.caSecret"),
            ("OSS", json!({"path": "b/k", "gcpSecret": "keys"}), "gcpSecret"),
        ] {
            let refusal = ns.put(BACKUP, "wrong", spec(kind, store)).await.unwrap_err().to_string();
            assert!(refusal.contains(named), "{refusal}");
        }

        ns.secret("junk", &[("credentials.json", "{"), ("accessKeyID", "id"), ("ca.crt", "text")]).await?;
        let cases = [
            ("GCS", "gcpSecret", "junk", "SecretInvalid", "spec.gcs.gcpSecret: Secret \"junk\": key \"credentials.json\""),
            ("OSS", "ossSecret", "junk", "SecretKeyMissing", "spec.oss.ossSecret: Secret \"junk\": key \"accessKeySecret\""),
            ("S3", "awsSecret", "", "SecretKeyMissing", "spec.s3.awsSecret is not set"),
            ("GCS", "gcpSecret", "", "SecretKeyMissing", "--ambient-credentials"),
            ("S3", "caSecret", "absent", "SecretNotFound", "spec.s3.caSecret"),
            ("ABS", "caSecret", "junk", "SecretInvalid", "spec.abs.caSecret: Secret \"junk\""),
            ("GCS", "caSecret", "junk", "SecretInvalid", "spec.gcs.caSecret: Secret \"junk\""),
            ("OSS", "caSecret", "junk", "SecretInvalid", "spec.oss.caSecret: Secret \"junk\""),
        ];
        for (number, (kind, field, secret, reason, words)) in cases.into_iter().enumerate() {
            let store = json!({"path": "bucket/key", "endpoint": ns.testbed.url(9000), field: secret});
            ns.put(BACKUP, &format!("case-{number}"), spec(kind, store)).await?;
            reports(ns, BACKUP, &format!("case-{number}"), reason, words).await?;
        }
        Ok(())
    });
}

#[test]
fn the_charts_pass_on_what_workload_identity_needs() {
    Journey::using([]).run(async |_| {
        let values = "--set=ambientCredentials=true,serviceAccount.annotations.role=r,podLabels.use=u,\
                      extraEnv[0].name=TRUSTED,extraEnv[0].value=v";
        for operator in [Operator::Backup, Operator::Restore] {
            let chart = format!("charts/{}", operator.name());
            let render =
                async |more: &[&str]| helm(&[&["template", &chart, "--set=crds.install=false"], more].concat()).await;
            let (plain, given) = (render(&[]).await?, render(&[values]).await?);
            for line in
                ["- --ambient-credentials\n", "  annotations:\n    role: r\n", "        use: u\n", "- name: TRUSTED\n"]
            {
                assert!(given.contains(line) && !plain.contains(line), "{line:?} in {given}");
            }
            assert!(render(&[r"--set=podLabels.app\.kubernetes\.io/name=other"]).await.is_err());
        }
        Ok(())
    });
}
