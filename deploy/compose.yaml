# A SuperLink behind its proxy, and three sites. See docs/deployment.md.
name: fedmeadow

x-service: &service
  image: fedmeadow
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      UID: ${FEDMEADOW_UID:-1000}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]

x-health: &health
  interval: 10s
  start_period: 60s

x-site: &site
  <<: *service
  networks: [outer]
  depends_on:
    proxy: {condition: service_healthy}

services:
  superlink:
    <<: *service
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
    # Whoever reaches this port can run code on every site. Never publish it beyond loopback.
    ports: ["127.0.0.1:8000:8000"]
    networks: [inner]
    volumes:
      - ./federation/server:/credentials:ro
      - ./runs:/runs
      - superlink:/state
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8000"]

  proxy:
    <<: *service
    command: [nginx, -e, stderr, -p, /state, -c, /config/nginx.conf]
    ports: ["8443:8443"]
    networks: [inner, outer]
    volumes:
      - ./federation/server:/credentials:ro
      - ./nginx.conf:/config/nginx.conf:ro
      - proxy:/state
    depends_on:
      superlink: {condition: service_healthy, restart: true}
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8443"]

  client-0:
    <<: *site
    command:
      - flower-supernode
      - --superlink=proxy:8443
      - --port=9094
      - --root-certificates=/credentials/ca.crt
      - --auth-supernode-private-key=/credentials/supernode.key
      - --node-config=name="client-0" data="/data" state="/state"
    volumes:
      - ./federation/sites/client-0:/credentials:ro
      - ./sites/client-0:/data:ro
      - client-0:/state
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9094"]

  client-1:
    <<: *site
    command:
      - flower-supernode
      - --superlink=proxy:8443
      - --port=9095
      - --root-certificates=/credentials/ca.crt
      - --auth-supernode-private-key=/credentials/supernode.key
      - --node-config=name="client-1" data="/data" state="/state"
    volumes:
      - ./federation/sites/client-1:/credentials:ro
      - ./sites/client-1:/data:ro
      - client-1:/state
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9095"]

  client-2:
    <<: *site
    command:
      - flower-supernode
      - --superlink=proxy:8443
      - --port=9096
      - --root-certificates=/credentials/ca.crt
      - --auth-supernode-private-key=/credentials/supernode.key
      - --node-config=name="client-2" data="/data" state="/state"
    volumes:
      - ./federation/sites/client-2:/credentials:ro
      - ./sites/client-2:/data:ro
      - client-2:/state
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9096"]

networks:
  inner:
  outer:

volumes:
  superlink:
  proxy:
  client-0:
  client-1:
  client-2:
