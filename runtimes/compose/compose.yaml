services:
  main:
    image: ${IMAGE}
    command: sleep infinity
    depends_on:
      web:
        condition: service_healthy
  web:
    image: ${IMAGE}
    command: python3 -m http.server 80
    mem_limit: 256m
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('localhost', 80))"]
      interval: 0.5s
      retries: 60
