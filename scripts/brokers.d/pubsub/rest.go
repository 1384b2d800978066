package main

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"strings"

	pb "cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// restRoutes forwards the calls that Google's Rust client makes over REST, and two for tests.
func restRoutes(s strict) http.Handler {
	const topic, subscription = "/v1/projects/{project}/topics/{id}", "/v1/projects/{project}/subscriptions/{id}"
	routes := http.NewServeMux()
	routes.Handle("PUT "+topic, forward("name", s.CreateTopic))
	routes.Handle("GET "+topic, forward("topic", s.GetTopic))
	routes.Handle("PATCH "+topic, forward("topic", s.UpdateTopic))
	routes.Handle("DELETE "+topic, forward("topic", s.DeleteTopic))
	routes.Handle("GET "+topic+"/subscriptions", forward("topic", s.ListTopicSubscriptions))
	routes.Handle("GET /v1/projects/{project}/subscriptions", forward("project", s.ListSubscriptions))
	routes.Handle("PUT "+subscription, forward("name", s.CreateSubscription))
	routes.Handle("GET "+subscription, forward("subscription", s.GetSubscription))
	routes.Handle("DELETE "+subscription, forward("subscription", s.DeleteSubscription))
	// The id ends in `:publish` or `:pull`.
	routes.Handle("POST "+topic, forward[pb.PublishRequest]("topic", s.Publish))
	routes.Handle("POST "+subscription, forward[pb.PullRequest]("subscription", s.Pull))
	return routes
}

// forward reads a request from the body, with the resource's name from the path in `field`.
// If that field holds a whole resource, the name goes into it.
func forward[T any, Q interface {
	*T
	proto.Message
}, A proto.Message](field protoreflect.Name, call func(context.Context, Q) (A, error)) http.HandlerFunc {
	answer := func(r *http.Request) ([]byte, error) {
		request := Q(new(T))
		body, err := io.ReadAll(r.Body)
		if err == nil && len(body) > 0 {
			err = protojson.Unmarshal(body, request)
		}
		if err != nil {
			return nil, invalid("%v", err)
		}
		name := "projects/" + r.PathValue("project")
		if id, _, _ := strings.Cut(r.PathValue("id"), ":"); id != "" {
			name += "/" + strings.Split(r.URL.Path, "/")[4] + "/" + id
		}
		fields := request.ProtoReflect()
		target := fields.Descriptor().Fields().ByName(field)
		if target.Message() != nil {
			fields, target = fields.Mutable(target).Message(), target.Message().Fields().ByName("name")
		}
		fields.Set(target, protoreflect.ValueOfString(name))
		result, err := call(r.Context(), request)
		if err != nil {
			return nil, err
		}
		return protojson.Marshal(result)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		body, err := answer(r)
		if err == nil {
			_, err = w.Write(body)
		} else {
			err = refuse(w, status.Convert(err))
		}
		if err != nil {
			log.Print(err)
		}
	}
}

func refuse(w http.ResponseWriter, refusal *status.Status) error {
	number := http.StatusBadRequest
	switch refusal.Code() {
	case codes.NotFound:
		number = http.StatusNotFound
	case codes.AlreadyExists:
		number = http.StatusConflict
	}
	w.WriteHeader(number)
	name := code.Code(refusal.Code()).String()
	return json.NewEncoder(w).Encode(map[string]any{
		"error": map[string]any{"code": number, "status": name, "message": refusal.Message()},
	})
}
