package fakeworker

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// These methods only compute or report. Every other one needs the admin key, if there is one.
var forCallers = []string{
	"Generate", "Embed", "HealthCheck", "ServerReflectionInfo", "GetModelInfo", "GetServerInfo", "GetLoads",
	"GetTokenizer", "ListLoadedLoRAAdapters", "SubscribeKvEvents",
}

// accessOptions sets up TLS and the keys.
func accessOptions(config Config) ([]grpc.ServerOption, error) {
	transport, err := config.transport()
	return []grpc.ServerOption{
		grpc.Creds(droppingCredentials{transport}),
		grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			if err := config.checkKey(ctx, info.FullMethod); err != nil {
				return nil, err
			}
			return handle(ctx, request)
		}),
		grpc.ChainStreamInterceptor(func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			if err := config.checkKey(stream.Context(), info.FullMethod); err != nil {
				return err
			}
			return handle(service, stream)
		}),
	}, err
}

func (c Config) transport() (credentials.TransportCredentials, error) {
	if c.TLSCert == "" && c.TLSKey == "" && c.TLSClientCA == "" {
		return insecure.NewCredentials(), nil
	}
	if c.TLSCert == "" || c.TLSKey == "" {
		return nil, errors.New("TLS needs both --tls-cert and --tls-key")
	}
	pair, err := tls.LoadX509KeyPair(c.TLSCert, c.TLSKey)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair}}
	if c.TLSClientCA != "" {
		roots, err := os.ReadFile(c.TLSClientCA)
		if err != nil {
			return nil, fmt.Errorf("--tls-client-ca: %w", err)
		}
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		if !config.ClientCAs.AppendCertsFromPEM(roots) {
			return nil, fmt.Errorf("--tls-client-ca %s holds no PEM certificate", c.TLSClientCA)
		}
	}
	return credentials.NewTLS(config), nil
}

func (c Config) checkKey(ctx context.Context, method string) error {
	bears := func(key string) bool {
		return key != "" && slices.ContainsFunc(metadata.ValueFromIncomingContext(ctx, "authorization"), func(header string) bool {
			scheme, given, _ := strings.Cut(header, " ")
			return strings.EqualFold(scheme, "bearer") && given == key
		})
	}
	const lacks = "authorization: the header must be `Bearer` and the server's "
	switch {
	case strings.HasPrefix(method, "/grpc.health.v1.Health/"), bears(c.AdminAPIKey):
	case c.AdminAPIKey != "" && !slices.Contains(forCallers, path.Base(method)):
		return status.Error(codes.Unauthenticated, lacks+"admin API key")
	case c.APIKey != "" && !bears(c.APIKey):
		return status.Error(codes.Unauthenticated, lacks+"API key")
	}
	return nil
}
