# A SuperLink behind its proxy, and three sites. See docs/guides/deploying.md.
name: fedmeadow

x-service: &service
  image: ${FEDMEADOW_IMAGE:-fedmeadow}
  pull_policy: never
  user: "${FEDMEADOW_UID:-1000}"
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  # Engines pass their own proxy into containers, and it must not get these calls.
  environment: &environment
    no_proxy: &direct localhost,127.0.0.1,::1,superlink,proxy
    NO_PROXY: *direct

x-health: &health
  interval: 10s
  start_period: 60s

x-site: &site
  <<: *service
  command:
    - fedmeadow
    - join
    - --superlink=proxy:8443
    - --bundle=/credentials
    - --data=/data
    - --state=/state
    - --stay
  networks: [outer]

services:
  # Whoever reaches its port can run code on it, so that port is never published.
  superlink:
    <<: *service
    build: # here alone, since parallel builds of one tag collide
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - flower-superlink
      - --host=0.0.0.0
      - --port=8000
      - --ssl-ca-certfile=/credentials/ca.crt
      - --ssl-certfile=/credentials/server.pem
      - --ssl-keyfile=/credentials/server.key
      - --enable-supernode-auth
      - --database=/state/superlink.db
      - --disable-runtime-dependency-installation
    environment: # glibc would hand each piece of a model back to the kernel, and fault it in again
      <<: *environment
      MALLOC_MMAP_THRESHOLD_: "33554432"
      MALLOC_TRIM_THRESHOLD_: "268435456"
      GLIBC_TUNABLES: glibc.malloc.hugetlb=1
    networks:
      inner: # nginx looks the name up once, so the address must outlive a restart
        ipv4_address: ${FEDMEADOW_NET:-10.213.84}.2
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/server:/credentials:ro
      - ${FEDMEADOW_DIR:-.}/runs:/runs
      - superlink:/state
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8000"]

  proxy:
    <<: *service
    command: [nginx, -e, stderr, -p, /state, -c, /config/nginx.conf]
    cap_add: [CHOWN, SETGID, SETUID] # as root of a rootless engine, nginx changes its user
    ports: ["${FEDMEADOW_LISTEN:-8443}:8443"]
    networks:
      inner:
        ipv4_address: ${FEDMEADOW_NET:-10.213.84}.3
      outer:
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/server:/credentials:ro
      - ./nginx.conf:/config/nginx.conf:ro
      - proxy:/state
    depends_on: [superlink]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8443"]

  # For the operator's commands: docker compose run --rm operator fedmeadow ...
  operator:
    <<: *service
    profiles: [operator]
    restart: "no"
    networks:
      inner:
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/server:/credentials:ro
      - ${FEDMEADOW_DIR:-.}/runs:/runs
      - ./flower.toml:/state/.flwr/config.toml:ro

  client-0:
    <<: *site
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/sites/client-0:/credentials:ro
      - ${FEDMEADOW_DIR:-.}/sites/client-0:/data:ro
      - client-0:/state

  client-1:
    <<: *site
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/sites/client-1:/credentials:ro
      - ${FEDMEADOW_DIR:-.}/sites/client-1:/data:ro
      - client-1:/state

  client-2:
    <<: *site
    volumes:
      - ${FEDMEADOW_DIR:-.}/federation/sites/client-2:/credentials:ro
      - ${FEDMEADOW_DIR:-.}/sites/client-2:/data:ro
      - client-2:/state

networks:
  inner:
    ipam:
      config:
        - subnet: ${FEDMEADOW_NET:-10.213.84}.0/27
          ip_range: ${FEDMEADOW_NET:-10.213.84}.16/28
          gateway: ${FEDMEADOW_NET:-10.213.84}.1
  outer:

volumes:
  superlink:
  proxy:
  client-0:
  client-1:
  client-2:
