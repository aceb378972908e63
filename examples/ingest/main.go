// Ingest limits each tenant's uploads in bytes a second and in open streams.
// Senders are slowed by flow control, and no byte is lost.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/policy"
)

const limits = `
services:
  shop.v1.Ingest:
    limits:
      - {name: bandwidth, rate: 1MiB/s, burst: 128KiB, unit: BYTES, key: "metadata:tenant"}
      - {name: streams, max_in_flight: 2, key: "metadata:tenant"}
      # With no authentication a caller can invent tenants, so its address is limited too.
      - {name: streams-per-address, max_in_flight: 16, key: ip}
`

type ingest struct {
	shopv1.UnimplementedIngestServer
}

func (ingest) Upload(stream shopv1.Ingest_UploadServer) error {
	for receipt := (&shopv1.Receipt{}); ; {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return stream.SendAndClose(receipt)
		}
		if err != nil {
			return err
		}
		receipt.Bytes += int64(len(chunk.GetData()))
	}
}

func main() {
	limiter := demo.Must(interceptor.NewServer(interceptor.ServerConfig{Policy: demo.Must(policy.Parse([]byte(limits)))}))
	defer limiter.Close()
	server := grpc.NewServer(limiter.ServerOptions()...)
	defer server.Stop()
	shopv1.RegisterIngestServer(server, ingest{})
	conn := demo.Connect(server)
	defer conn.Close()

	fmt.Println("Each tenant may send 1 MiB a second on up to 2 streams. Each upload is 1 MiB.")
	var uploads sync.WaitGroup
	for _, tenant := range []string{"acme", "acme", "acme", "globex"} {
		uploads.Go(func() { upload(shopv1.NewIngestClient(conn), tenant) })
	}
	uploads.Wait()
}

func upload(client shopv1.IngestClient, tenant string) {
	start := time.Now()
	stream := demo.Must(client.Upload(metadata.AppendToOutgoingContext(context.Background(), "tenant", tenant)))
	for range 32 {
		if stream.Send(&shopv1.Chunk{Data: make([]byte, 32<<10)}) != nil {
			break // CloseAndRecv says why
		}
	}
	receipt, err := stream.CloseAndRecv()
	if err != nil {
		fmt.Printf("%s: %s\n", tenant, status.Convert(err).Message())
		return
	}
	fmt.Printf("%s: %d bytes arrived in %.1f s\n", tenant, receipt.GetBytes(), time.Since(start).Seconds())
}
