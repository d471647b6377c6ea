# From the repository's root: docker build -f deploy/Dockerfile -t seawall .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN deploy/release

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/dist/seawall /seawall
COPY --from=build /src/target/dist/seawall-*-linux/LICENSE /src/target/dist/seawall-*-linux/NOTICES /
COPY deploy/image.toml /etc/seawall/seawall.toml
ENV SEAWALL_CONFIG=/etc/seawall/seawall.toml
USER 65532:65532
EXPOSE 8080 9901
HEALTHCHECK --interval=10s --timeout=3s --start-period=60s CMD ["/seawall", "health"]
ENTRYPOINT ["/seawall"]
