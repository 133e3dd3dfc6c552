# For the journeys: a lease short enough to wait out, and long enough to hold on a loaded machine.
leaderElection:
  leaseDuration: 10s
  renewDeadline: 7s
  retryPeriod: 1s
# As in a network whose only way out is a proxy. The testbed's own addresses and names are called directly.
extraEnv:
  - {name: HTTP_PROXY, value: "http://proxy.testbed.test:3128"}
  - {name: HTTPS_PROXY, value: "http://proxy.testbed.test:3128"}
  - {name: NO_PROXY, value: "10.0.0.0/8,fd00::/8,localhost,.svc,.cluster.local,.corp.test"}
